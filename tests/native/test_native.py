"""The library without Python, and how it is built."""

import importlib.util
import os
import re
import shutil
from pathlib import Path

import pytest
from commands import output_of
from models import Decoder, save_pt2

import mpkc
from mpkc.codegen import toolchain
from mpkc.errors import BuildError, DeviceError
from mpkc.target import find_gpu

HERE = Path(__file__).parent
CLIENTS = {
    "C99": ["cc", "-std=c99", HERE / "c_client.c"],
    "C++": ["c++", "-std=c++11", "-pthread", HERE / "cpp_client.cpp"],
}


def run_client(language, folder, program, *flags):
    strict = ["-Wall", "-Wextra", "-pedantic", "-Werror"]
    output_of(*CLIENTS[language], *strict, *flags, f"-I{folder}/include", folder / "libmodel.so", "-o", program)
    tokens, message = output_of(program, folder).splitlines()[:2]
    assert message == "the prompt is empty"
    return [int(token) for token in tokens.split()]


@pytest.mark.parametrize("language", CLIENTS)
def test_a_native_program_generates(language, decoder_folder, tmp_path):
    tokens = run_client(language, decoder_folder, tmp_path / "client")
    assert [tokens] == mpkc.load(decoder_folder).generate([[1, 2, 3]], 5)


def test_only_the_api_is_exported(decoder_folder):
    exported = output_of("nm", "-D", "--defined-only", "--format=just-symbols", decoder_folder / "libmodel.so").split()
    assert set(exported) == set(re.findall(r"(mpkc_\w+)\(", (decoder_folder / "include/mpkc.h").read_text()))


@pytest.mark.thorough
def test_the_command_in_the_source_builds_a_library_that_is_clean_under_asan(tmp_path):
    model = Decoder(width=33, hidden=45, head_dim=10, head_norm=True, bias=True)
    folder = mpkc.compile(
        save_pt2(model, tmp_path), tmp_path / "out", arch="host", max_context=7, max_batch=1, build=False
    )
    command = (folder / "src/model.cu").read_text().splitlines()[1].removeprefix("//")
    output_of(f"{command} -O1 -fsanitize=address", shell=True, cwd=folder)
    tokens = run_client("C99", folder, tmp_path / "client", "-fsanitize=address")
    assert tokens == model.logits([[1, 2, 3, *tokens[:-1]]])[0, 2:].argmax(-1).tolist()


def has_nvcc_wheel():
    wheels = importlib.util.find_spec("nvidia")
    return wheels and any(Path(root, "cu13/bin/nvcc").exists() for root in wheels.submodule_search_locations)


@pytest.fixture
def without_system_nvcc(monkeypatch):
    which = shutil.which
    monkeypatch.setattr(shutil, "which", lambda name: None if name == "nvcc" else which(name))
    monkeypatch.delenv("CUDA_HOME", raising=False)


@pytest.mark.skipif(not has_nvcc_wheel(), reason="needs the [cuda] extra")
@pytest.mark.usefixtures("without_system_nvcc")
def test_nvidias_wheels_build_a_library_that_asks_for_a_gpu(decoder_file, tmp_path):
    folder = mpkc.compile(decoder_file, tmp_path / "out", arch="sm_90a", max_context=8, max_batch=1)
    if not find_gpu():
        with pytest.raises(DeviceError, match=r"no usable NVIDIA GPU.*--arch host"):
            mpkc.load(folder)
    assert b"megakernel" in (folder / "libmodel.so").read_bytes()
    assert b"nvshmem" not in (folder / "libmodel.so").read_bytes()


@pytest.mark.usefixtures("without_system_nvcc")
def test_nvcc_comes_from_cuda_home_or_is_asked_for(tmp_path, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(BuildError, match=r"\[cuda\] extra"):
        toolchain.find_compiler("sm_90a")
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/nvcc").touch()
    monkeypatch.setenv("CUDA_HOME", os.fspath(tmp_path))
    assert toolchain.find_compiler("sm_90a")[0] == os.fspath(tmp_path / "bin/nvcc")
