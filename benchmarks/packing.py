"""Packs and decodes every tensor of a published model with the kernel's own code, and fails if a bit changes."""

import argparse
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download

from mpkc import _runtime
from mpkc.ir.weight_files import read_weights
from mpkc.support.safetensors_io import DTYPES


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    folder = Path(snapshot_download(parser.parse_args().model, allow_patterns=["*.safetensors"]))
    exact, sizes, escapes = [], [], []
    for weight in (tensor for path in folder.glob("*.safetensors") for tensor in read_weights(path).values()):
        bits = weight.read().astype(DTYPES["BF16"]).reshape(weight.matrix_shape).view(np.uint16)
        decoded, counts = _runtime.pack_and_decode(bits)
        exact.append(np.array_equal(decoded, bits))
        if len(weight.shape) > 1:
            sizes.append(bits.size)
            escapes.append(counts)
    spills = [counts > _runtime.MAX_ESCAPES for counts in escapes]
    print(f"{sum(exact)} of {len(exact)} tensors come back exactly")
    print(f"escapes: {sum(counts.sum() for counts in escapes) / sum(sizes):.4%} of the matrices' weights")
    print(f"spills: {sum(map(np.sum, spills)) / sum(map(np.size, spills)):.4%} of their units")
    print(f"in the worst matrix: {max(map(np.mean, spills)):.2%}")
    return 0 if exact and all(exact) else 1


if __name__ == "__main__":
    sys.exit(main())
