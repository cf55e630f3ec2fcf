"""The stored formats: plan files, and the names in pickled models."""
