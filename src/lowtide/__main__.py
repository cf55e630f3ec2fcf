"""`python -m lowtide` is the `lowtide` command."""

import sys

from _lowtide_command import main

sys.exit(main())
