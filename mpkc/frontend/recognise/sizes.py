"""The sizes that the user gave for free dimensions."""

from collections.abc import Mapping, Sequence

from mpkc.errors import InputError
from mpkc.frontend.program import InputSpec


def known_sizes(
    specs: Sequence[InputSpec], dims: Mapping[str, int], example_shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, int]:
    free = list(dict.fromkeys(size for spec in specs for size in spec.shape if isinstance(size, str)))
    for name, size in dims.items():
        if name not in free or size < 1:
            raise InputError(f"--dim {name}={size} must give a positive size to one of the free dimensions {free}")
    sizes = dict(dims)
    shapes = {spec.name: spec.shape for spec in specs}
    for name, example in example_shapes.items():
        if name not in shapes:
            raise InputError(f"the example '{name}' is none of the model's inputs, {list(shapes)}")
        pairs = list(zip(shapes[name], example, strict=False))
        wanted = [sizes.setdefault(own, given) if isinstance(own, str) else own for own, given in pairs]
        if len(example) != len(shapes[name]) or wanted != list(example):
            shape = [sizes.get(own, own) if isinstance(own, str) else own for own in shapes[name]]
            raise InputError(f"the example '{name}' has the shape {list(example)}, and the model needs {shape}")
    return sizes
