"""Compiles and loads the C++ half of the device."""

import ctypes
import os
import sysconfig
import tempfile
import zlib
from pathlib import Path
from unittest import mock

import torch
from filelock import FileLock  # a dependency of torch
from torch.utils import cpp_extension


def load() -> ctypes.CDLL:
    source = Path(__file__).resolve().with_name("sim.cpp")
    key = zlib.crc32(b"".join(path.read_bytes() for path in [source, *sorted(source.parent.glob("*.h"))]))
    key = zlib.crc32(torch.__file__.encode(), key)
    build_directory = Path(tempfile.gettempdir(), f"lowtide-simdev-{torch.__version__}-{key:08x}")
    build_directory.mkdir(exist_ok=True)
    major, minor = (int(part) for part in torch.__version__.split(".")[:2])
    # torch looks for ninja on PATH, which lacks an environment that was never activated.
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])

    with FileLock(build_directory / "build.lock"), mock.patch.dict(os.environ, PATH=path):
        if not (build_directory / "complete").exists():
            # A killed build leaves torch's own lock behind, and torch would wait on it for ever.
            (build_directory / "lock").unlink(missing_ok=True)
            cpp_extension.load(
                "sim",
                [str(source)],
                extra_cflags=["-O0", f"-DSIM_TORCH={major * 100 + minor}"],
                build_directory=str(build_directory),
                is_python_module=False,
            )
            (build_directory / "complete").touch()
        library = ctypes.CDLL(str(build_directory / "sim.so"))

    library.sim_set_capacity.argtypes = [ctypes.c_int, ctypes.c_int64]
    library.sim_memory_allocated.restype = ctypes.c_int64
    library.sim_max_memory_allocated.restype = ctypes.c_int64
    library.sim_bytes_copied.restype = ctypes.c_int64
    return library
