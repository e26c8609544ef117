"""Writes the grammar that a request's answer must follow, in llguidance's dialect of Lark."""

import json

from mpkc.runtime.text.grammar import json_rule
from mpkc.server.errors import ApiError
from mpkc.server.protocol import GenerationRequest
from mpkc.support.arguments import as_text

_ANY_OBJECT = {"type": "object"}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def format_rule(body: GenerationRequest) -> str | None:
    """Returns the body of a rule for the format that the request asks for, if it asks for one."""
    rules = []
    if (wanted := body.response_format) and wanted.type == "json_object":
        rules.append(json_rule(_ANY_OBJECT))
    if wanted and wanted.type == "json_schema":
        if not wanted.json_schema:
            raise ApiError(400, "a response_format of the type json_schema needs a json_schema", "response_format")
        rules.append(json_rule(wanted.json_schema.json_schema))
    if structured := body.structured_outputs:
        if structured.json_schema is not None:
            rules.append(json_rule(structured.json_schema))
        if structured.json_object:
            rules.append(json_rule(_ANY_OBJECT))
        if structured.regex is not None:
            from llguidance import regex_to_lark

            rules.append(f"/{regex_to_lark(as_text('regex', structured.regex))}/")
        if structured.choice:
            rules.append(" | ".join(map(literal, structured.choice)))
    if len(rules) > 1:
        raise ApiError(400, "response_format and structured_outputs may name one format in all", "response_format")
    return rules[0] if rules else None
