"""Runs a step's forward and backward, with each saved tensor kept, offloaded or rebuilt."""
