import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import click
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from mpkc import api
from mpkc.cli.common import PATH, json_option, load_options
from mpkc.cli.requests import read_requests
from mpkc.codegen.folder import read_manifest
from mpkc.errors import ArtifactError, InputError
from mpkc.model import Model, Request


class _Text:
    """Between text and tokens, where the model came with a tokenizer."""

    def __init__(self, folder: Path) -> None:
        read_manifest(folder)
        self.path = folder / "tokenizer.json"
        self.tokenizer: Any = None
        if self.path.exists():
            try:
                self.tokenizer = Tokenizer.from_file(str(self.path))
            except Exception as error:  # the library raises nothing more exact
                raise ArtifactError(f"{self.path} is damaged: {error}") from error
            self.tokenizer.no_truncation()
            self.tokenizer.no_padding()

    def encode(self, text: str) -> list[int]:
        if not self.tokenizer:
            raise InputError(f"a text prompt needs {self.path}; copy the model's there, or pass tokens with --requests")
        if any("\ud800" <= character <= "\udfff" for character in text):
            raise InputError("the prompt is not valid Unicode")
        return list(self.tokenizer.encode(text).ids)

    def continuation(self, prompt: list[int], tokens: Iterator[int] | list[int]) -> Iterator[str]:
        """A token's text depends on those before it, and a character may span several."""
        decoder = DecodeStream(skip_special_tokens=True)
        for token in prompt:
            decoder.step(self.tokenizer, token)
        for token in tokens:
            yield decoder.step(self.tokenizer, token) or ""


@click.command()
@click.option("--prompt", help="Text to continue.")
@click.option("--requests", "requests_path", metavar="FILE.jsonl", type=PATH, help="One request a line.")
@click.option("--max-new-tokens", default=32, help="For each request that doesn't say.")
@click.option("--ignore-eos", is_flag=True, help="Go on past the model's end-of-text tokens.")
@json_option
@load_options
def generate(
    folder: Path,
    prompt: str | None,
    requests_path: Path | None,
    max_new_tokens: int,
    ignore_eos: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Continue prompts greedily with a compiled decoder."""
    if (prompt is None) == (requests_path is None):
        raise InputError("pass either --prompt or --requests")
    text, defaults = _Text(folder), Request([], max_new_tokens, ignore_eos=ignore_eos)
    if requests_path:
        requests = read_requests(requests_path, defaults, text.encode)
    else:
        requests = [replace(defaults, tokens=text.encode(prompt or ""))]
    with api.load(folder, **options) as model:
        if prompt is not None and not as_json:
            tokens = list(requests[0].tokens)
            for piece in text.continuation(tokens, model.stream(tokens, max_new_tokens, ignore_eos=ignore_eos)):
                click.echo(prompt + piece, nl=False)
                prompt = ""
            click.echo(prompt)
            return
        for result in _results(model, requests, text):
            click.echo(json.dumps(result) if as_json else result.get("text", " ".join(map(str, result["tokens"]))))


def _results(model: Model, requests: list[Request], text: _Text) -> Iterator[dict[str, Any]]:
    """In the order of the requests, each as soon as it and all before it have ended."""
    results: list[dict[str, Any]] = [{"tokens": [], "finish_reason": None} for _ in requests]
    shown = 0
    for update in model.serve(requests):
        results[update.index]["tokens"] += update.tokens
        results[update.index]["finish_reason"] = update.finish_reason
        while shown < len(results) and (result := results[shown])["finish_reason"]:
            if text.tokenizer:
                result["text"] = "".join(text.continuation(list(requests[shown].tokens), result["tokens"]))
            yield result
            shown += 1
