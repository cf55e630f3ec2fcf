"""Decides what to keep, recompute and offload. Works on numbers alone: nothing here imports torch."""
