"""Which changes make the builder compile a source again, and what it evicts. The sources here are a few lines each."""

import os
import time

import pytest

import mpkc
from mpkc.codegen import toolchain

SOURCES = {
    "src/model.cu": '// libone.so\n#include "device/task.h"\nconst char* text = "a//b"; /* mul_5 */\n',
    "src/runtime.cu": "#include <api.h>\n",
    "src/build_id.cu": "",
    "src/runtime/device/task.h": '#include "nested.h"\n',
    "src/runtime/device/nested.h": "int nested = 1;\n",
    "src/runtime/device/unused.h": "int unused = 1;\n",
    "src/runtime/src/exports.map": "{ local: *; };\n",
    "include/api.h": "int api = 1;\n",
}
DAY = 24 * 3600


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("MPKC_CACHE", str(tmp_path / "cache"))
    for name, text in SOURCES.items():
        path = tmp_path / "out" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return tmp_path / "out"


def compiled_sources(folder, arch="host"):
    return toolchain.build_library(folder, arch, "libmodel.so")


@pytest.mark.parametrize(
    ("name", "old", "new", "count"),
    [
        ("src/model.cu", "libone.so", "libtwo.so", 0),
        ("src/model.cu", "mul_5", "layers.3.mlp", 0),
        ("src/runtime/device/unused.h", "1", "2", 0),
        ("src/model.cu", "a//b", "a//c", 1),
        ("src/runtime/device/nested.h", "1", "2", 1),
        ("include/api.h", "1", "2", 1),
    ],
)
def test_only_code_that_a_source_includes_counts(name, old, new, count, folder):
    assert compiled_sources(folder) == 3
    (folder / name).write_text(SOURCES[name].replace(old, new))
    assert compiled_sources(folder) == count


def test_another_library_name_reuses_the_kernel(decoder_file, decoder_folder, arch, tmp_path):
    options = {"max_context": 80, "max_batch": 4, "dtype": "fp16", "build": False}
    renamed = mpkc.compile(decoder_file, tmp_path, arch=arch, name="renamed", **options)
    assert toolchain.build_library(renamed, arch, "librenamed.so") <= 1  # The build id may differ.


def test_nvccs_flags_and_host_compiler_count(folder, tmp_path, monkeypatch):
    def install(name, script):
        (tmp_path / "bin").mkdir(exist_ok=True)
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "bin" / name).chmod(0o755)

    # This stand-in only creates its last argument, which is the output.
    install("nvcc", 'for last; do :; done\n[ "$last" = --version ] || : > "$last"')
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    for variable, value, host_compiler in [
        ("NVCC_APPEND_FLAGS", "-O1", "gcc"),
        ("NVCC_APPEND_FLAGS", "-O3", "gcc"),
        ("NVCC_CCBIN", "first++", "first++"),
        ("NVCC_PREPEND_FLAGS", "-ccbin second++", "second++"),
    ]:
        monkeypatch.setenv(variable, value)
        install(host_compiler, "echo 12")
        assert [compiled_sources(folder, "sm_90a") for _ in range(2)] == [3, 0]
        install(host_compiler, "echo 13")
        assert compiled_sources(folder, "sm_90a") == 3


def test_objects_that_are_long_unused_or_beyond_the_limit_are_evicted(folder, tmp_path):
    def age(path, days):
        os.utime(path, (time.time() - days * DAY,) * 2)
        return path

    def add(name, days, size=1):
        with (cache / name).open("wb") as file:
            file.truncate(size)  # The file is sparse.
        return age(cache / name, days)

    cache = tmp_path / "cache"
    compiled_sources(folder)
    used = [age(path, 40) for path in cache.iterdir()]
    kept = [add(f"{'a' * 16}-{'0' * 16}.o", 2), add("foreign.o", 40)]
    add(f"{'b' * 16}-{'0' * 16}.o", 31)
    assert compiled_sources(folder) == 0
    assert set(cache.iterdir()) == {*used, *kept}

    kept.append(add(f"{'c' * 16}-{'0' * 16}.o", 3, 3 << 29))
    add(f"{'d' * 16}-{'0' * 16}.o", 4, 3 << 29)
    compiled_sources(folder)
    assert set(cache.iterdir()) == {*used, *kept}
