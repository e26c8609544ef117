"""The tensors of a Hugging Face folder, under the names and in the shapes that transformers gives them at load."""

import json
from collections import defaultdict
from collections.abc import Sequence
from functools import partial, reduce
from pathlib import Path
from typing import Any

import numpy as np
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import Concatenate, MergeModulelist, WeightConverter, WeightRenaming

from mpkc.errors import ModelFileError
from mpkc.ir.values import Array, Weight
from mpkc.tensor_file import read_weights


def read_checkpoint(folder: Path) -> dict[str, Weight]:
    index, single = folder / "model.safetensors.index.json", folder / "model.safetensors"
    if single.exists():
        return read_weights(single)
    if not index.exists():
        raise ModelFileError(f"{single} is missing; save the model as safetensors, or pass --random-weights")
    try:
        shards = sorted({Path(name).name for name in json.loads(index.read_bytes())["weight_map"].values()})
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ModelFileError(f"{index} is damaged: {error}") from error
    return {name: weight for shard in shards for name, weight in read_weights(folder / shard).items()}


def as_loaded(model: Any, checkpoint: dict[str, Weight]) -> dict[str, Weight]:
    """A tensor that transformers renames is under both names. Those of single experts are replaced by their stack."""
    mapping = get_model_conversion_mapping(model)
    renamings = [own for own in mapping if isinstance(own, WeightRenaming)]
    stackings = [own for own in mapping if _stacks(own)]
    loaded: dict[str, Weight] = {}
    stacks: dict[tuple[str, int], dict[tuple[int, int], Weight]] = defaultdict(dict)
    for name, weight in checkpoint.items():
        renamed = reduce(lambda key, own: own.rename_source_key(key)[0], renamings, name)
        for stacking in stackings:
            stack, pattern = stacking.rename_source_key(renamed)
            if pattern and (numbers := [int(word) for word in renamed.split(".") if word.isdecimal()]):
                parts = stacking.source_patterns
                stacks[stack, len(parts)][numbers[-1], parts.index(pattern)] = weight
                break
        else:
            loaded.setdefault(renamed, weight)
            loaded[name] = weight
    return {name: _stacked(name, parts, weights) for (name, parts), weights in stacks.items()} | loaded


def _stacks(transform: Any) -> bool:
    """Whether it stacks numbered matrices, and joins the rows of several for each number."""
    steps = transform.operations if isinstance(transform, WeightConverter) else []
    found = [(type(own), getattr(own, "dim", None)) for own in steps]
    return found in ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)])


def _stacked(name: str, parts: int, weights: dict[tuple[int, int], Weight]) -> Weight:
    first, experts = next(iter(weights.values())), 1 + max(expert for expert, _ in weights)
    places = (divmod(place, parts) for place in range(experts * parts))
    if missing := next((place for place in places if place not in weights), None):
        raise ModelFileError(f"the safetensors lack expert {missing[0]}'s part of '{name}'")
    if odd := next((own for own in weights.values() if (own.shape, own.dtype) != (first.shape, first.dtype)), None):
        raise ModelFileError(f"'{odd.name}' and '{first.name}' must have one shape and type")
    shape = (experts, parts * first.matrix_shape[0], first.matrix_shape[1])
    return Weight(name, shape, first.dtype, partial(_join, [weights[place] for place in sorted(weights)], shape))


def _join(weights: Sequence[Weight], shape: tuple[int, ...]) -> Array:
    joined = np.empty((len(weights), *weights[0].shape), weights[0].read().dtype)
    for place, weight in enumerate(weights):
        joined[place] = weight.read()
    return joined.reshape(shape)
