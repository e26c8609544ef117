"""What a model is compiled for."""

import ctypes
from dataclasses import dataclass
from typing import Literal, TypeAlias

from mpkc import _runtime
from mpkc.errors import InputError

COMPUTE_CAPABILITIES = {"sm_90a": 90, "sm_100a": 100, "host": 0}
# Model widths divide evenly by it, and it streams weights as fast as all 132 SMs of an H100.
GPU_WORKERS = 128
EMULATOR_WORKERS = 4
MOST_WORKERS = _runtime.MAX_WORKERS
# With fewer rows, the matmuls of a small model have too few tiles for a GPU's workers.
GPU_PREFILL_ROWS = 1024

Launch: TypeAlias = Literal["aot", "jit", "hybrid"]
Balance: TypeAlias = Literal["hybrid", "static"]
RANK_COUNTS = (1, 2, 4, 8)


@dataclass(frozen=True)
class Target:
    arch: str
    workers: int

    @property
    def compute_capability(self) -> int:
        return COMPUTE_CAPABILITIES[self.arch]

    @property
    def prefill_rows(self) -> int:
        return _runtime.PANEL_ROWS if self.arch == "host" else GPU_PREFILL_ROWS


@dataclass(frozen=True)
class Gpu:
    arch: str
    multiprocessors: int


def _driver() -> ctypes.CDLL | None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    return None if driver.cuInit(0) else driver


def count_gpus() -> int:
    driver, count = _driver(), ctypes.c_int()
    return 0 if not driver or driver.cuDeviceGetCount(ctypes.byref(count)) else count.value


def find_gpu(index: int = 0) -> Gpu | None:
    """Asked from the driver alone."""
    driver, device = _driver(), ctypes.c_int()
    if not driver or driver.cuDeviceGet(ctypes.byref(device), index):
        return None

    def attribute(number: int) -> int:
        value = ctypes.c_int()
        driver.cuDeviceGetAttribute(ctypes.byref(value), number, device)
        return value.value

    multiprocessors, major, minor = attribute(16), attribute(75), attribute(76)
    return Gpu(_full_name(f"sm_{major}{minor}"), multiprocessors)


def _full_name(arch: str) -> str:
    return f"{arch}a" if f"{arch}a" in COMPUTE_CAPABILITIES else arch


def choose_target(arch: str | None, workers: int | None, device: int = 0) -> Target:
    """`arch` may also be None (this GPU, else sm_90a) or "auto" (this GPU if it is supported, else the emulator)."""
    gpu = None if arch == "host" else find_gpu(device)
    if arch == "auto":
        arch = gpu.arch if gpu and gpu.arch in COMPUTE_CAPABILITIES else "host"
    name = _full_name(arch) if arch else gpu.arch if gpu else "sm_90a"
    if name not in COMPUTE_CAPABILITIES:
        which = f"--arch {name}" if arch else f"this machine's GPU ({name})"
        raise InputError(f"{which} is not supported; choose --arch from {', '.join(COMPUTE_CAPABILITIES)}")
    if workers is None:
        # One SM is left for the manager.
        available = gpu.multiprocessors - 1 if gpu and gpu.arch == name else GPU_WORKERS
        workers = EMULATOR_WORKERS if name == "host" else min(available, GPU_WORKERS)
    if not 1 <= workers <= MOST_WORKERS:
        raise InputError(f"--workers must be from 1 to {MOST_WORKERS}, not {workers}")
    return Target(name, workers)
