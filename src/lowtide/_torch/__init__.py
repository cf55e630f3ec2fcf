"""Every private torch name and version difference that lowtide depends on, in one module per topic."""
# ruff: noqa: F403

from .autograd import *
from .devices import *
from .distributed import *
from .modes import *
from .modules import *
from .operators import *
from .optimizers import *
from .overrides import *
from .tensors import *
from .tiling import *
