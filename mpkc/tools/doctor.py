"""Checks what a machine has for compiling and running models."""

import re
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, version

from mpkc.artifact import nvshmem
from mpkc.codegen import toolchain
from mpkc.errors import BuildError
from mpkc.support.files import cache_folder
from mpkc.target import ARCHITECTURES, count_gpus, driver_version, find_gpu

CUDA_MAJOR = 13


@dataclass(frozen=True)
class Finding:
    name: str
    found: str
    needed_for: str
    remedy: str | None  # This is None if all is well.
    is_essential: bool


# A result says what was found, and what to do about it.
Result = tuple[str, str | None]


def examine() -> list[Finding]:
    checks: list[tuple[str, Callable[[], Result], str, bool]] = [
        ("C++ compiler", _host_compiler, "for every build", True),
        ("build cache", _cache, "for every build", True),
        ("nvcc", _nvcc, "to build for a GPU", False),
        ("driver", _driver, "to run on a GPU", False),
        ("GPU", _gpu, "to run at speed", False),
        ("Hugging Face", _huggingface, "to compile a folder or hub name, though not a file", False),
        ("NVSHMEM", _nvshmem, "for --tp", False),
    ]
    findings = []
    for name, check, purpose, is_essential in checks:
        found, remedy = check()
        findings.append(Finding(name, found, purpose, remedy, is_essential))
    return findings


def _output(command: list[str], source: str = "") -> str | None:
    try:
        return subprocess.run(command, input=source, capture_output=True, text=True, timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return None


def _host_compiler() -> Result:
    remedy = "install g++ 9 or later (`apt install g++`), or name another in CXX"
    try:
        command = toolchain.find_compiler("host")
    except BuildError:
        return "not found", remedy
    if _output([*command, "-std=c++17", "-fsyntax-only", "-x", "c++", "-"], "#include <optional>") is None:
        return f"{command[0]} can't compile C++17", remedy
    return (_output([*command, "--version"]) or command[0]).splitlines()[0], None


def _cache() -> Result:
    folder = cache_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"0")
    except OSError as error:
        return f"{folder}: {error.strerror}", "name another folder in MPKC_CACHE"
    return str(folder), None


def _nvcc() -> Result:
    remedy = f"install mpkc with its [cuda] extra, or put the nvcc of CUDA {CUDA_MAJOR} first on PATH"
    try:
        nvcc = toolchain.find_compiler("sm_90a")[0]
    except BuildError:
        return "not found", remedy
    if not (release := re.search(r"release ((\d+)\.\d+)", _output([nvcc, "--version"]) or "")):
        return f"{nvcc} doesn't run", remedy
    return f"{release[1]}, {nvcc}", remedy if int(release[2]) < CUDA_MAJOR else None


def _driver() -> Result:
    remedy = "install NVIDIA's driver 580 or later; in a container, pass `--gpus all`"
    if not (number := driver_version()):
        return "not found", remedy
    return f"for CUDA {number // 1000}.{number % 1000 // 10}", remedy if number < CUDA_MAJOR * 1000 else None


def _gpu() -> Result:
    gpus = list(filter(None, map(find_gpu, range(count_gpus()))))
    found = "; ".join(f"{gpu.arch} with {gpu.multiprocessors} SMs" for gpu in gpus) or "not found"
    supported = ", ".join(name for name in ARCHITECTURES if name != "host")
    remedy = f"use one of {supported}; without one, `--arch host` runs a model on the CPU emulator"
    return found, None if any(gpu.arch in ARCHITECTURES for gpu in gpus) else remedy


def _huggingface() -> Result:
    try:
        return ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers")), None
    except PackageNotFoundError as error:
        return f"no {error.name}", "install mpkc with its [huggingface] extra"


def _nvshmem() -> Result:
    try:
        return str(nvshmem.find_nvshmem()), None
    except BuildError:
        return "not found", "install mpkc with its [tp] extra, or set NVSHMEM_HOME"
