"""Replacements for other libraries' tools, as fixed policies on lowtide's runtime and offload backends."""
