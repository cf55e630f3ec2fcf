"""`python tests/drycuda ARGUMENT...` runs `python ARGUMENT...` on drycuda."""

import os
import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])
    import drycuda

    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], drycuda.create_environment())
