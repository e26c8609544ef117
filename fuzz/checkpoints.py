"""Compiles damaged copies of quantised checkpoints or of drafters, and keeps those that end in a fault.

It changes the quantization_config or a drafter's whole config, or else the name, the shape or the type of a tensor.
"""

import json
import random
import shutil
from pathlib import Path
from typing import Any

import torch
from damage import damage, fuzz, make_parser
from safetensors.torch import load_file, save_file

import mpkc

DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int32, torch.int64, torch.float16, torch.float32, torch.float64]


def damage_tensor(path: Path, rng: random.Random) -> None:
    tensors = load_file(path)
    tensor = tensors.pop(name := rng.choice(sorted(tensors)))
    rows = torch.atleast_1d(tensor)
    replacements = [
        {},
        {f"{name}_": tensor},
        {name: tensor.float().to(rng.choice(DTYPES))},
        {name: torch.full_like(tensor.float(), rng.choice([0, -1, 3e38, torch.nan])).to(tensor.dtype)},
        {name: tensors[rng.choice(sorted(tensors))]},
        *(
            {name: shaped}
            for shaped in (rows[1:], rows[:0], rows[..., :1], rows[None], rows.flatten(), rows.flatten()[0])
        ),
    ]
    save_file({key: value.contiguous().clone() for key, value in (tensors | rng.choice(replacements)).items()}, path)


def write_damaged(source: Path, folder: Path, rng: random.Random) -> None:
    model = shutil.copytree(source, folder / "model", copy_function=shutil.copyfile)
    if rng.random() < 0.35:
        damage_tensor(rng.choice(sorted(model.glob("*.safetensors"))), rng)
        return
    path = rng.choice(sorted({*model.glob("config.json"), *model.glob("*quant*.json")}))
    config = json.loads(path.read_text())
    damage(config.get("quantization_config", config), rng)
    path.write_text(json.dumps(config))


def main() -> None:
    parser = make_parser(__doc__, "small Hugging Face folders")
    parser.add_argument("--target", type=Path, help="the models are drafters for this one")
    options = parser.parse_args()

    def compile_model(folder: Path) -> None:
        model = folder / "model"
        given: dict[str, Any] = {"model": options.target, "draft": model} if options.target else {"model": model}
        mpkc.compile(**given, output=folder / "out", arch="host", max_batch=1, max_context=64, workers=1, build=False)

    fuzz(options, write_damaged, compile_model)


if __name__ == "__main__":
    main()
