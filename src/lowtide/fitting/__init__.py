"""`fit`: profiles a model's steps, plans them, and enforces a budget."""
