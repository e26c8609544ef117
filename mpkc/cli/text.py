"""Between text and tokens, where the model came with a tokenizer."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from mpkc.cli.chat import ChatTemplate, Messages
from mpkc.codegen.folder import read_manifest
from mpkc.errors import ArtifactError, InputError
from mpkc.files import read_text, refuse_lfs_pointer


class Text:
    def __init__(self, folder: Path) -> None:
        read_manifest(folder)
        self.path = folder / "tokenizer.json"
        self.tokenizer: Any = None
        if self.path.exists():
            refuse_lfs_pointer(self.path, ArtifactError)
            try:
                self.tokenizer = Tokenizer.from_str(read_text(self.path))
            except Exception as error:  # the library raises nothing more exact
                raise ArtifactError(f"{self.path} is damaged: {error}") from error
            self.tokenizer.no_truncation()
            self.tokenizer.no_padding()

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.path.parent)

    def encode(self, prompt: str | Messages) -> list[int]:
        if not self.tokenizer:
            raise InputError(f"a text prompt needs {self.path}; copy the model's there, or pass tokens with --requests")
        text = prompt if isinstance(prompt, str) else self._template.render(prompt)
        if any("\ud800" <= character <= "\udfff" for character in text):
            raise InputError("the prompt is not valid Unicode")
        # A template writes the special tokens itself.
        return list(self.tokenizer.encode(text, add_special_tokens=isinstance(prompt, str)).ids)

    def decoder_after(self, prompt: list[int]) -> Callable[[list[int]], str]:
        """Gives the text of further tokens. That depends on those before them, and a character may span several."""
        stream = DecodeStream(skip_special_tokens=True)

        def decode(tokens: list[int]) -> str:
            return "".join(stream.step(self.tokenizer, token) or "" for token in tokens)

        decode(prompt)
        return decode
