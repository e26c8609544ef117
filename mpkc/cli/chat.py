"""A model's chat template. It is the model's own code, so it runs in Jinja's sandbox, and only when asked for."""

import json
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn, TypeAlias

from jinja2 import TemplateError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from mpkc.errors import ArtifactError, InputError
from mpkc.files import read_text

Messages: TypeAlias = list[dict[str, Any]]


class _GenerationTag(Extension):
    """Marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _read_object(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise ArtifactError(f"{path} is damaged: {error}") from error


class ChatTemplate:
    def __init__(self, folder: Path) -> None:
        config = _read_object(folder / "special_tokens_map.json") | _read_object(folder / "tokenizer_config.json")
        self.special_tokens = {
            name: token.get("content") if isinstance(token, dict) else token
            for name, token in config.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        # Jinja's own would escape for HTML.
        environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
        environment.globals.update(raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form))
        path = folder / "chat_template.jinja"
        try:
            source = read_text(path) if path.exists() else config.get("chat_template")
            if isinstance(source, list):
                source = {named["name"]: named["template"] for named in source}.get("default")
            if not source:
                raise InputError(f"the model has no chat template; put one in {path}, or pass a plain prompt")
            self.template = environment.from_string(source)
        except (TemplateError, UnicodeError, KeyError, TypeError) as error:
            raise ArtifactError(f"the chat template in {folder} is damaged: {error}") from error

    def render(self, messages: Messages) -> str:
        """Up to where the assistant's answer starts."""
        if not messages or not all(isinstance(own, dict) and {"role", "content"} <= own.keys() for own in messages):
            raise InputError("'messages' must be one or more objects, each with a 'role' and a 'content'")
        given = {"messages": messages, "add_generation_prompt": True, "tools": None, "documents": None}
        try:
            return self.template.render(self.special_tokens | given)
        except Exception as error:  # a template can raise anything
            raise InputError(f"the chat template doesn't take these messages: {error}") from error
