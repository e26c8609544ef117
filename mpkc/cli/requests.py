"""Request files: one JSON object a line."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from mpkc.errors import InputError
from mpkc.model import Request

# Greedy decoding is the same under any top_k, top_p and seed.
TYPES: dict[str, tuple[type, ...]] = {
    "tokens": (list,),
    "prompt": (str,),
    "max_new_tokens": (int,),
    "stop_tokens": (list,),
    "ignore_eos": (bool,),
    "temperature": (float, int),
    "top_k": (int,),
    "top_p": (float, int),
    "seed": (int,),
}


def read_requests(path: Path, defaults: Request, encode: Callable[[str], list[int]]) -> list[Request]:
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except OSError as error:
        raise InputError(f"can't read {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text: {error}") from error
    requests = []
    for number, line in enumerate(lines, 1):
        try:
            requests += [_parse(line, defaults, encode)] if line.strip() else []
        except json.JSONDecodeError as error:
            raise InputError(f"{path}, line {number}: it is not JSON: {error.msg} at column {error.colno}") from error
        except InputError as error:
            raise InputError(f"{path}, line {number}: {error}") from error
    return requests


def _parse(line: str, defaults: Request, encode: Callable[[str], list[int]]) -> Request:
    given = json.loads(line)
    if not isinstance(given, dict):
        raise InputError("a request must be a JSON object")
    fields = {key: value for key, value in given.items() if value is not None}
    for key, value in fields.items():
        if key not in TYPES:
            raise InputError(f"the key '{key}' is unknown; a request may have {', '.join(TYPES)}")
        if type(value) not in TYPES[key]:
            raise InputError(f"'{key}' must be of the type {TYPES[key][0].__name__}, and is {json.dumps(value)}")
    if ("tokens" in fields) == ("prompt" in fields):
        raise InputError("a request needs either 'tokens' or 'prompt'")
    if fields.get("temperature", 0) != 0:
        raise InputError(f"decoding is greedy, so the temperature must be 0, not {fields['temperature']}")
    if "prompt" in fields:
        fields["tokens"] = encode(fields["prompt"])
    return replace(defaults, **{key: fields[key] for key in vars(defaults) if key in fields})
