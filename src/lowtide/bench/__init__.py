"""Compares memory-saving methods, for `lowtide bench` and for the project's own benchmarks."""
