"""Missing and damaged inputs of the compiler."""

import json
import random
import zipfile
from contextlib import suppress

import numpy as np
import onnx
import pytest
from models import imported, save_pt2, sequential
from onnx import helper, numpy_helper
from torch import nn

import mpkc
from mpkc.errors import InputError, ModelFileError, MpkcError, UnsupportedError

WEIGHT = np.random.default_rng(0).normal(size=(6, 4)).astype(np.float32)


def write_onnx(folder, location=None, weight=WEIGHT):
    tensor = numpy_helper.from_array(weight, "w")
    if location:
        (folder / location).write_bytes(tensor.raw_data)
        onnx.external_data_helper.set_external_data(tensor, str(location))
        tensor.ClearField("raw_data")
    x, y = (helper.make_tensor_value_info(name, 1, ["n", width]) for name, width in (("x", 6), ("y", 4)))
    graph = helper.make_graph([helper.make_node("MatMul", ["x", "w"], ["y"])], "g", [x], [y], [tensor])
    (folder / "model.onnx").write_bytes(helper.make_model(graph).SerializeToString())
    return folder / "model.onnx"


@pytest.fixture(params=["onnx", "pt2"])
def model_file(request, tmp_path):
    return write_onnx(tmp_path) if request.param == "onnx" else save_pt2(sequential(nn.Linear(6, 4)), tmp_path)


@pytest.mark.parametrize("name", ["absent.onnx", "absent.pt2", "absent"])
def test_a_missing_model(name, tmp_path):
    with pytest.raises(ModelFileError, match=f"{name} doesn't exist"):
        imported(tmp_path / name)


def test_other_files_and_folders(tmp_path):
    (tmp_path / "model.pth").write_bytes(b"weights")
    with pytest.raises(InputError, match=r"not an \.onnx or \.pt2 file"):
        imported(tmp_path / "model.pth")
    with pytest.raises(ModelFileError, match=r"has no config\.json"):
        imported(tmp_path)


def test_a_file_cut_anywhere_is_refused(model_file):
    whole = model_file.read_bytes()
    for length in range(0, len(whole), len(whole) // 150 + 1):
        model_file.write_bytes(whole[:length])
        with pytest.raises(ModelFileError, match=model_file.name):
            imported(model_file)


def test_changed_bytes_give_a_graph_or_an_error_of_ours(model_file):
    whole, rng, refused = model_file.read_bytes(), random.Random(0), 0
    for _ in range(400):
        changed = bytearray(whole)
        changed[rng.randrange(len(whole))] ^= rng.randrange(1, 256)
        model_file.write_bytes(changed)
        refused += 1
        with suppress(MpkcError):
            imported(model_file)
            refused -= 1
    assert refused > 50


def test_a_changed_weight_in_a_pt2_is_noticed(tmp_path):
    model = sequential(nn.Linear(6, 4))
    path = save_pt2(model, tmp_path)
    stored = model.layers[0].weight.numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(stored, stored[::-1]))
    with pytest.raises(ModelFileError, match="CRC"):
        imported(path)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"use_pickle": false', '"use_pickle": true', "is pickled"),
        ('"name": "linear"', '"name": []', "a name in it is not text"),
        ('"name": "linear"', r'"name": "a\u0000b"', "a name in it is not text"),
        ('"name": "linear"', r'"name": "\ud800"', "surrogates not allowed"),
        ("aten.linear.default", "aten.neg.default", "3 arguments, and neg takes 1"),
        ('"as_int": 6', '"as_int": 6.0', "a size in it is not a count"),
    ],
)
def test_a_pt2_with_odd_json_is_refused(old, new, message, tmp_path):
    path = save_pt2(sequential(nn.Linear(6, 4)), tmp_path)
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(tmp_path / "odd.pt2", "w") as target:
        for name in source.namelist():
            data = source.read(name)
            target.writestr(name, json.dumps(json.loads(data)).replace(old, new) if name.endswith(".json") else data)
    with pytest.raises((ModelFileError, UnsupportedError), match=message):
        imported(tmp_path / "odd.pt2")


def test_external_data_must_be_whole_and_inside_the_folder(tmp_path):
    path, data = write_onnx(tmp_path, "weights.data"), tmp_path / "weights.data"
    np.testing.assert_array_equal(imported(path).evaluate({"x": np.eye(6)})["y"], WEIGHT)
    data.write_bytes(data.read_bytes()[:-1])
    with pytest.raises(ModelFileError, match=r"weights\.data is cut short"):
        imported(path)
    data.unlink()
    with pytest.raises(ModelFileError, match=r"weights\.data is missing"):
        imported(path)
    (tmp_path / "inner").mkdir()
    for location in ("../weights.data", data):
        with pytest.raises(ModelFileError, match="outside the folder"):
            imported(write_onnx(tmp_path / "inner", location))


def test_a_link_may_not_lead_out_of_the_folder_but_for_a_hub_cache(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots/0"
    blobs.mkdir(), snapshot.mkdir(parents=True)
    path = write_onnx(snapshot, "weights.data")
    for name, blob in (("weights.data", "1"), ("model.onnx", "2")):
        (snapshot / name).rename(blobs / blob)
        (snapshot / name).symlink_to(f"../../blobs/{blob}")
        if name == "weights.data":
            with pytest.raises(ModelFileError, match="outside the folder"):
                imported(path)
    np.testing.assert_array_equal(imported(path).evaluate({"x": np.eye(6)})["y"], WEIGHT)


@pytest.mark.parametrize("store", ["blobs/ab", "blobs", "elsewhere/ab", "models--other--name/blobs"])
def test_a_hub_cache_may_link_on_only_to_its_shared_blobs(store, tmp_path):
    """The model is small enough to stay in its repository's blobs, and its data is not."""
    repository = tmp_path / "models--owner--name"
    snapshot = repository / "snapshots/0/onnx"
    for folder in (snapshot, repository / "blobs", tmp_path / store):
        folder.mkdir(parents=True)
    path = write_onnx(snapshot, "weights.data")
    for name in ("model.onnx", "weights.data"):
        (snapshot / name).rename(repository / "blobs" / name)
        (snapshot / name).symlink_to(f"../../../blobs/{name}")
    shared = (repository / "blobs/weights.data").rename(tmp_path / store / ("ab" * 32))
    (repository / "blobs/weights.data").symlink_to(shared)
    if store == "blobs/ab":
        np.testing.assert_array_equal(imported(path).evaluate({"x": np.eye(6)})["y"], WEIGHT)
    else:
        with pytest.raises(ModelFileError, match="outside the folder"):
            imported(path)


@pytest.mark.parametrize("name", ["model.onnx", "weights.data", "model.pt2"])
def test_a_git_lfs_pointer_is_named(name, tmp_path):
    path = write_onnx(tmp_path, "weights.data")
    (tmp_path / name).write_text(f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 96\n")
    with pytest.raises(ModelFileError, match=f"{name} is a Git LFS pointer"):
        imported(tmp_path / name if name == "model.pt2" else path)


def test_a_small_file_that_stands_for_too_much_is_refused_at_once(tmp_path):
    model = onnx.load(path := write_onnx(tmp_path))
    model.opset_import.add(domain="own", version=1)
    for level in range(40):
        inner = (f"f{level - 1}", "own") if level else ("Relu", "")
        nodes = [helper.make_node(inner[0], [a], [b], domain=inner[1]) for a, b in ("ab", "bc")]
        model.functions.append(helper.make_function("own", f"f{level}", ["a"], ["c"], nodes, model.opset_import))
    model.graph.node.append(helper.make_node("f39", ["y"], ["z"], domain="own"))
    path.write_bytes(model.SerializeToString())
    with pytest.raises(UnsupportedError, match=f"has {2**40 + 1:,} nodes, and mpkc takes 1,048,576 at most"):
        imported(path)

    model = onnx.load(path := write_onnx(tmp_path))
    model.graph.initializer.append(numpy_helper.from_array(np.array([2**20, 2**20, 1, 4]), "shape"))
    model.graph.node.append(helper.make_node("Expand", ["y", "shape"], ["z"]))
    model.graph.output[0].name = "z"
    path.write_bytes(model.SerializeToString())
    with pytest.raises(UnsupportedError, match="elements at Expand"):
        imported(path, dims={"n": 1})


def test_too_many_tasks_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("mpkc.passes.tasks.tile.MAX_TASKS", 2)
    with pytest.raises(UnsupportedError, match=r"a step has \d+ tasks or more, and mpkc takes 2 at most"):
        mpkc.compile(write_onnx(tmp_path), tmp_path / "out", arch="host")


def test_external_data_may_lie_beyond_4_gb(tmp_path):
    path, offset = write_onnx(tmp_path, "weights.data"), 5 * 2**30 + 16
    with open(tmp_path / "weights.data", "wb") as file:
        file.seek(offset), file.write(WEIGHT.tobytes())
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data.add(key="offset", value=str(offset))
    path.write_bytes(model.SerializeToString())
    np.testing.assert_allclose(imported(path).evaluate({"x": np.eye(6)})["y"], WEIGHT)


def test_a_weight_that_overflows_fp16_is_refused(tmp_path):
    with pytest.raises(UnsupportedError, match="'w' overflows float16"):
        mpkc.compile(write_onnx(tmp_path, weight=WEIGHT * 1e5), tmp_path / "out", arch="host", dtype="fp16")
