"""Reading safetensors files."""

import sys

import numpy as np
import pytest
import torch
from commands import output_of
from safetensors.torch import save_file

from mpkc.errors import ModelFileError
from mpkc.ir.weight_files import read_weights


def test_tensors_are_mapped_and_unreadable_types_are_named(tmp_path, caplog):
    dtypes = [torch.bfloat16, torch.float16, torch.float32, torch.int64, torch.uint8, torch.bool]
    readable = {str(dtype): (torch.rand(3, 5) * 9).to(dtype) for dtype in dtypes}
    readable |= {"empty": torch.zeros(0, 4), "scalar": torch.tensor(3.0)}
    unreadable = {"fp8": torch.ones(7).to(torch.float8_e4m3fn), "complex": torch.ones(3, dtype=torch.complex64)}
    path = tmp_path / "model.safetensors"
    save_file(readable | unreadable, path)
    weights = read_weights(path)
    assert weights.keys() == readable.keys()
    for name, tensor in readable.items():
        np.testing.assert_array_equal(weights[name].read().astype(np.float64), tensor.double().numpy(), strict=True)
    assert "F8_E4M3, so it leaves out 'fp8'" in caplog.text
    assert "C64, so it leaves out 'complex'" in caplog.text

    # An array that was copied would not see a later write to the file.
    mapped = weights["torch.bfloat16"].read()
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert not mapped.any()


def test_bf16_needs_no_torch(tmp_path):
    save_file({"w": torch.tensor([1.5], dtype=torch.bfloat16)}, tmp_path / "model.safetensors")
    script = (
        "import sys, pathlib; sys.modules['torch'] = None; from mpkc.ir.weight_files import read_weights; "
        "print(float(read_weights(pathlib.Path(sys.argv[1]))['w'].read()[0]))"
    )
    assert output_of(sys.executable, "-Pc", script, tmp_path / "model.safetensors") == "1.5\n"


def test_a_cut_or_missing_file_is_named(tmp_path):
    path = tmp_path / "model.safetensors"
    save_file({"w": torch.ones(8)}, path)
    whole = path.read_bytes()
    for length in (len(whole) - 1, 12, 0):
        path.write_bytes(whole[:length])
        with pytest.raises(ModelFileError, match=r"model\.safetensors .*cut short"):
            read_weights(path)
    path.unlink()
    with pytest.raises(ModelFileError, match=r"can't read .*No such file"):
        read_weights(path)
