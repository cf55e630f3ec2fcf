"""Offload backends (pinned host memory and disk), and the state machine of an offloaded storage."""
