"""Resolves the sizes that the user gave for free dimensions."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from math import prod
from numbers import Integral
from typing import TypeAlias

from mpkc import _runtime
from mpkc.errors import InputError
from mpkc.frontend.trace.program import Program
from mpkc.ir.conditions import as_text, sizes_in, value_of

Dims: TypeAlias = Mapping[str, int | Sequence[int]]


def size_sets(program: Program, dims: Dims, example_shapes: Mapping[str, tuple[int, ...]]) -> list[dict[str, int]]:
    """Returns every combination of the given sizes. A dimension that nothing fixes is left out."""
    places = {f"{spec.name}.{axis}": size for spec in program.inputs for axis, size in enumerate(spec.shape)}
    choices: dict[str, list[int]] = {}
    for name, given in dims.items():
        dimension = name if name in program.free_sizes else places.get(name)
        sizes = list(dict.fromkeys(given)) if isinstance(given, Iterable) else [given]
        if (
            not isinstance(dimension, str)
            or not sizes
            or not all(isinstance(size, Integral) and size >= 0 for size in sizes)
        ):
            raise InputError(
                f"--dim {name}={','.join(map(str, sizes))} must give sizes to one of the free dimensions "
                f"{program.free_sizes}"
            )
        choices[dimension] = list(map(int, sizes))
    shapes = {spec.name: spec.shape for spec in program.inputs}
    for name, example in example_shapes.items():
        if name not in shapes:
            raise InputError(f"the example '{name}' is none of the model's inputs, {list(shapes)}")
        pairs = zip(shapes[name], example, strict=False)
        fits = [
            size in (choices.setdefault(declared, [size]) if isinstance(declared, str) else [declared])
            for declared, size in pairs
        ]
        if len(example) != len(shapes[name]) or not all(fits):
            shape = [
                choices[declared][0] if isinstance(declared, str) and declared in choices else declared
                for declared in shapes[name]
            ]
            raise InputError(f"the example '{name}' has the shape {list(example)}, and the model needs {shape}")
    if (count := prod(map(len, choices.values()))) > _runtime.MAX_GRAPHS:
        raise InputError(f"--dim makes {count} combinations of sizes, and a model may have {_runtime.MAX_GRAPHS}")
    return [dict(zip(choices, sizes, strict=True)) for sizes in product(*choices.values())]


def require_exported_for(program: Program, sets: Sequence[Mapping[str, int]]) -> None:
    """Checks each of the program's conditions whose sizes are all known."""
    shapes = {spec.name: spec.shape for spec in program.inputs}
    for sizes, condition in product(sets, program.conditions):
        dimensions = {size: shapes[size.input][size.axis] for size in sizes_in(condition)}
        known = {size: sizes.get(name) if isinstance(name, str) else name for size, name in dimensions.items()}
        if None not in known.values() and not value_of(condition, known.__getitem__):
            given = ", ".join(f"{size} = {value}" for size, value in known.items())
            raise InputError(
                f"the model was exported under the guard {as_text(condition)}, so its graph doesn't hold for {given}; "
                "export it again with an example of that size"
            )


def how_to_fix(program: Program, sizes: Mapping[str, int]) -> str:
    """Returns advice on how to fix the free sizes, which is empty if all are known."""
    missing = [name for name in program.free_sizes if name not in sizes]
    shapes = ", ".join(f"{spec.name} [{', '.join(map(str, spec.shape))}]" for spec in program.inputs[:4])
    options = " ".join(f"--dim {name}=N" for name in missing[:4])
    return f"give {options}, or --example-inputs, to fix the free sizes of {shapes}" if missing else ""
