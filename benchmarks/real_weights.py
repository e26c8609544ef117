"""Compares two published models, with their own weights, with ONNX Runtime and transformers."""

import argparse
import tempfile

import numpy as np
import onnxruntime
import transformers
from huggingface_hub import snapshot_download

import mpkc

SENTENCES = [
    "The quick brown fox jumps over the lazy dog near the river bank.",
    "Hello there",
    "A compiler turns a graph into one kernel.",
]
PROMPTS = ["The capital of France is", "Once upon a time, there was", "My favorite programming language is"]
NEW_TOKENS = 16


def embeddings(output: str, arch: str, dtype: str) -> str:
    folder = snapshot_download("Xenova/all-MiniLM-L6-v2", allow_patterns=["onnx/model.onnx", "*.json"])
    path, tokenizer = f"{folder}/onnx/model.onnx", transformers.AutoTokenizer.from_pretrained(folder)
    inputs = dict(tokenizer(SENTENCES, padding=True, return_tensors="np"))
    (want,) = onnxruntime.InferenceSession(path).run(None, inputs)
    (got,) = mpkc.load(mpkc.compile(path, output, arch=arch, dtype=dtype, example_inputs=inputs)).run(inputs).values()
    cosines = (got * want).sum(-1) / np.linalg.norm(got, axis=-1) / np.linalg.norm(want, axis=-1)
    is_real = inputs["attention_mask"] == 1
    return f"least cosine {cosines[is_real].min():.5f}, and {cosines[~is_real].min():.5f} for padding"


def greedy_text(output: str, arch: str, dtype: str) -> str:
    name = "distilbert/distilgpt2"
    tokenizer, theirs = (
        transformers.AutoTokenizer.from_pretrained(name),
        transformers.AutoModelForCausalLM.from_pretrained(name),
    )
    ours, equal = mpkc.load(mpkc.compile(name, output, arch=arch, dtype=dtype, max_batch=1)), 0
    for ids in (tokenizer(prompt, return_tensors="pt").input_ids for prompt in PROMPTS):
        want = theirs.generate(ids, max_new_tokens=NEW_TOKENS, do_sample=False)[:, ids.shape[1] :]
        equal += ours.generate(ids.tolist(), NEW_TOKENS) == want.tolist()
    return f"{equal} of {len(PROMPTS)} texts are equal"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", default="auto")
    arch = parser.parse_args().arch
    for check in (embeddings, greedy_text):
        for dtype in ("bf16", "fp16"):
            with tempfile.TemporaryDirectory() as output:
                print(f"{check.__name__}, {dtype}: {check(output, arch, dtype)}", flush=True)


if __name__ == "__main__":
    main()
