"""Trains a model that stays in host memory, by copying each weight to the device as it is used."""
