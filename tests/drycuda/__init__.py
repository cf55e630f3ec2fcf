"""Runs torch's CUDA build without a GPU; see README.md. This module builds the libraries, and does not import torch."""

import fcntl
import hashlib
import importlib.util
import os
import runpy
import subprocess
import sys
from pathlib import Path

_SOURCE_DIRECTORY = Path(__file__).resolve().parent
_TORCH_DIRECTORY = Path(importlib.util.find_spec("torch").origin).parent
_COMPILER = ("g++", "-O2", "-DNDEBUG", "-std=c++20", "-shared", "-fPIC")


def is_supported():
    """Whether torch is a CUDA 13 build for Linux, whose ABI the libraries implement."""
    cuda_version = runpy.run_path(str(_TORCH_DIRECTORY / "version.py"))["cuda"] or ""
    return sys.platform == "linux" and cuda_version.startswith("13.")


def _compile_libraries(build_directory):
    site_directory = _TORCH_DIRECTORY.parent
    cuda_headers = [
        f"-I{site_directory}/nvidia/cu13/include",
        f"-idirafter{site_directory}/triton/backends/nvidia/include",
    ]
    runtime_sources = sorted(_SOURCE_DIRECTORY.glob("runtime/*.cpp"))
    runtime_options = [
        "-o",
        build_directory / "libcuda.so.1",
        "-Wl,-soname,libcuda.so.1",
        "-fvisibility=hidden",
        "-ldl",
    ]
    subprocess.run([*_COMPILER, *cuda_headers, *runtime_sources, *runtime_options], check=True)
    for alias in ("libcuda.so", "libnvidia-ml.so.1"):
        (build_directory / alias).unlink(missing_ok=True)
        (build_directory / alias).symlink_to("libcuda.so.1")
    torch_options = [f"-I{_TORCH_DIRECTORY}/include", f"-L{_TORCH_DIRECTORY}/lib", "-ltorch_cpu", "-lc10"]
    costs_source = _SOURCE_DIRECTORY / "operator_costs.cpp"
    subprocess.run([*_COMPILER, costs_source, "-o", build_directory / "operator_costs.so", *torch_options], check=True)


def build_libraries():
    """Returns the directory of the libraries, which are compiled once for each version of the sources and of torch."""
    if not is_supported():
        raise RuntimeError(f"drycuda needs a CUDA 13 build of torch on Linux, which {_TORCH_DIRECTORY} is not.")
    sources = sorted(path for pattern in ("*.cpp", "*.h") for path in _SOURCE_DIRECTORY.rglob(pattern))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in (*sources, _TORCH_DIRECTORY / "version.py")))
    cache_directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    build_directory = cache_directory / "lowtide-drycuda" / digest.hexdigest()[:16]
    build_directory.mkdir(parents=True, exist_ok=True)
    with (build_directory / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (build_directory / "complete").exists():
            _compile_libraries(build_directory)
            (build_directory / "complete").touch()
    return build_directory


def create_environment():
    """Returns `os.environ` with the variables under which a Python process, and its children, run on drycuda."""
    build_directory = build_libraries()
    prepended_paths = {
        "LD_PRELOAD": [build_directory / "libcuda.so.1"],
        "LD_LIBRARY_PATH": [build_directory],
        "PYTHONPATH": [_SOURCE_DIRECTORY / "startup", _SOURCE_DIRECTORY.parent],
    }
    return os.environ | {
        **{
            name: os.pathsep.join(filter(None, [*map(str, paths), os.environ.get(name)]))
            for name, paths in prepended_paths.items()
        },
        "DRYCUDA_BUILD_DIRECTORY": str(build_directory),
        "TRITON_LIBCUDA_PATH": str(build_directory),
        "OMP_NUM_THREADS": "1",  # the host clock is the CPU time of all threads
    }
