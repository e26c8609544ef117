"""Finds the compiler, and builds an output folder's library with it."""

import os
import re
import shlex
import shutil
from pathlib import Path

from mpkc import _runtime
from mpkc.artifact.nvshmem import NVSHMEM_LIBRARY, find_nvshmem, install_folders, needs_nvshmem
from mpkc.errors import BuildError
from mpkc.support.files import cache_folder
from mpkc.target import is_emulated, parts_of

SOURCES = ["src/model.cu", "src/runtime.cu", "src/build_id.cu"]
INCLUDE_FOLDERS = ["src/runtime", "include"]
HOST_FLAGS = ["-fPIC", "-fvisibility=hidden", "-fno-strict-aliasing"]
UNUSED_SETTING = 177  # This is nvcc's warning about a constant that an instantiation doesn't use.
LINK_FLAGS = ["-shared", "-Xlinker", "--version-script=src/runtime/src/exports.map"]
# These variables change what a compiler does without appearing in its command.
INCLUDE_VARIABLES = ["CPATH", "CPLUS_INCLUDE_PATH"]
NVCC_VARIABLES = ["NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN"]


def _nvshmem_flags(home: Path | str) -> tuple[list[str], list[str]]:
    """Returns the flags for compiling and those for linking."""
    return [f"-I{home}/include"], [f"-L{home}/lib", f"-l:{NVSHMEM_LIBRARY}", "-Xlinker", f"-rpath={home}/lib"]


def find_compiler(arch: str) -> list[str]:
    if is_emulated(arch):
        command = shlex.split(os.environ.get("CXX", "")) or ["c++"]
        if not shutil.which(command[0]):
            raise BuildError(f"the C++ compiler '{command[0]}' was not found; install g++, or name another in CXX")
        return command
    if nvcc := shutil.which("nvcc"):
        return [nvcc]
    for found in install_folders("CUDA_HOME", "cu13"):
        if (found / "bin/nvcc").is_file():
            # The wheels keep their libraries in lib/, where nvcc doesn't look.
            return [str(found.absolute() / "bin/nvcc"), f"-L{found.absolute() / 'lib'}"]
    raise BuildError(
        "nvcc was not found on PATH or in CUDA_HOME; install mpkc with its [cuda] extra, "
        "or pass --arch host or --no-build"
    )


def _compile_flags(arch: str) -> list[str]:
    if is_emulated(arch):
        return ["-std=c++17", "-O2", *HOST_FLAGS, "-x", "c++"]
    host_flags = f"-Xcompiler={','.join(HOST_FLAGS)}"
    return ["-std=c++17", "-O2", code_flag(arch), f"-diag-suppress={UNUSED_SETTING}", host_flags]


def code_flag(arch: str) -> str:
    design, device = parts_of(arch)
    instructions = design if design.is_before_hopper else device
    return f"-gencode=arch=compute_{instructions.name[3:]},code={device.name}"


def _link_flags(arch: str) -> list[str]:
    return [*LINK_FLAGS, "-pthread"] if is_emulated(arch) else LINK_FLAGS


def one_command(arch: str, library: str, ranks: int) -> str:
    """Returns what a user would type instead of calling `build_library`."""
    includes = [f"-I{folder}" for folder in INCLUDE_FOLDERS]
    compiler = "c++" if is_emulated(arch) else "nvcc"
    headers, libraries = _nvshmem_flags("$NVSHMEM_HOME") if needs_nvshmem(arch, ranks) else ([], [])
    flags = [*_compile_flags(arch), *includes, *headers, *_link_flags(arch), *libraries]
    return " ".join([compiler, *flags, *SOURCES, "-o", library])


def _nvcc_host_compiler() -> str:
    """Returns the compiler that nvcc runs for host code: the one named by -ccbin, else by NVCC_CCBIN, else gcc."""
    flags = " ".join(os.environ.get(name, "") for name in ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS"))
    named = re.findall(r"""(?:-ccbin|--compiler-bindir)[=\s]+("[^"]*"|\S+)""", flags)
    compiler: str = named[-1].strip('"') if named else os.environ.get("NVCC_CCBIN") or "gcc"
    return os.path.join(compiler, "gcc") if os.path.isdir(compiler) else compiler


def build_library(folder: Path, arch: str, library: str | None, ranks: int = 1) -> int:
    """Returns how many sources were not in the cache. Without a library, it only fills the cache, ahead of a build."""
    compiler = find_compiler(arch)
    headers, libraries = _nvshmem_flags(find_nvshmem()) if needs_nvshmem(arch, ranks) else ([], [])
    host_compilers = [] if is_emulated(arch) else [_nvcc_host_compiler()]
    variables = INCLUDE_VARIABLES if is_emulated(arch) else INCLUDE_VARIABLES + NVCC_VARIABLES
    return _runtime.build_library(
        folder=str(folder),
        compile=[*compiler, *_compile_flags(arch), *headers],
        link=[*compiler, *_link_flags(arch), *libraries],
        sources=SOURCES if library else SOURCES[:-1],  # The build id is known last.
        include_folders=INCLUDE_FOLDERS,
        output=library or "",
        cache=str(cache_folder()),
        compilers=[compiler[0], *host_compilers],
        environment=[f"{name}={os.environ.get(name, '')}" for name in variables],
    )
