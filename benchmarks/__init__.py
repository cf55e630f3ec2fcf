"""Measures lowtide beside the tools that it replaces: `python -m benchmarks --help`."""
