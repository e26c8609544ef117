"""Finds NVSHMEM, which the library of a folder with several GPU ranks links against."""

import importlib.util
import os
from pathlib import Path

from mpkc.errors import BuildError
from mpkc.target import is_emulated

NVSHMEM_LIBRARY = "libnvshmem_host.so.3"


def install_folders(variable: str, wheel: str) -> list[Path]:
    homes = [Path(home)] if (home := os.environ.get(variable)) else []
    wheels = importlib.util.find_spec("nvidia")
    return homes + [Path(root, wheel) for root in (wheels and wheels.submodule_search_locations) or []]


def needs_nvshmem(arch: str, ranks: int) -> bool:
    return ranks > 1 and not is_emulated(arch)


def find_nvshmem() -> Path:
    for home in install_folders("NVSHMEM_HOME", "nvshmem"):
        if (home / "lib" / NVSHMEM_LIBRARY).is_file():
            return home.absolute()
    raise BuildError("--tp needs NVSHMEM on GPUs; install mpkc with its [tp] extra, or set NVSHMEM_HOME")
