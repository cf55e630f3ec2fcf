"""Python imports this at startup, so every process in drycuda's environment has the modelled clock."""

import drycuda.device  # noqa: F401
