"""Measures and counts the memory that is allocated on each device."""
