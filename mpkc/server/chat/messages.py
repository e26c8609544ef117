"""Turns the messages and tools of OpenAI's API into the form that chat templates take, and so into a prompt."""

import json
import re
from array import array
from typing import Any

from pydantic import ValidationError

from mpkc.runtime.text.chat_template import Messages, Tools
from mpkc.runtime.text.tokenizer import Tokenizer
from mpkc.server.chat import formats
from mpkc.server.errors import ApiError
from mpkc.server.protocol import Chat, Function, Tool

# Most templates take a call's arguments as an object. DeepSeek's join them to a string, and so need their JSON.
_JOINS_ARGUMENTS = re.compile(r"\+ \w+\['function']\['arguments'] \+")


def chat_prompt(tokenizer: Tokenizer, chat: Chat, cache_salt: str | None = None) -> "array[int]":
    template = tokenizer.config.chat_template or ""
    messages = _for_template(chat.messages, template)
    return tokenizer.packed_chat(messages, chat.tools or None, _template_variables(chat, template), cache_salt)


def functions_of(tools: Tools) -> dict[str, Function]:
    functions = {}
    for number, tool in enumerate(tools):
        try:
            function = Tool.model_validate(tool).function
        except ValidationError as error:
            detail = error.errors()[0]
            raise ApiError(
                400, f"tools[{number}].{'.'.join(map(str, detail['loc']))}: {detail['msg']}", "tools"
            ) from None
        if function.name in functions:
            raise ApiError(400, f"two tools are named '{function.name}'", "tools")
        functions[function.name] = function
    return functions


def _for_template(messages: Messages, template: str) -> Messages:
    converted = []
    for number, message in enumerate(messages):
        try:
            converted.append(_convert(message, template))
        except ValueError as error:
            raise ApiError(400, f"messages[{number}]: {error}", "messages") from None
    return converted


def _template_variables(chat: Chat, template: str) -> dict[str, Any]:
    variables: dict[str, Any] = {"add_generation_prompt": chat.add_generation_prompt}
    if (effort := chat.reasoning_effort) and "reasoning_effort" in template:
        variables["reasoning_effort"] = effort
    elif effort and "enable_thinking" in template:
        variables["enable_thinking"] = effort != "none"
    elif effort and (effort != "none" or formats.reasoning_format(template)):
        raise ApiError(400, "the model's chat template has no setting for reasoning_effort", "reasoning_effort")
    return variables | chat.chat_template_kwargs


def _convert(given: dict[str, Any], template: str) -> dict[str, Any]:
    # Templates test whether a key is present, and clients send back the nulls of an earlier answer.
    message = {key: value for key, value in given.items() if value is not None}
    if not isinstance(role := message.get("role"), str):
        raise ValueError("it needs a role")
    # A template that doesn't know a role would leave the message out.
    if role == "developer" and role not in template:
        message["role"] = "system"
    elif role not in ("system", "user", "assistant", "tool") and role not in template:
        raise ValueError(f"the model's chat template has no role '{role}'")
    if unsupported := message.keys() & {"audio", "function_call"}:
        raise ValueError(f"'{min(unsupported)}' is not supported")
    message["content"] = _text_of(message.get("content", ""))
    if reasoning := message.get("reasoning_content") or message.get("reasoning"):
        message["reasoning_content"] = message["reasoning"] = reasoning
        # gpt-oss's template has another name for it, and refuses it beside the content of a call.
        if "message.thinking" in template and not (message["content"] and message.get("tool_calls")):
            message["thinking"] = reasoning
    if calls := message.pop("tool_calls", None):
        if not isinstance(calls, list):
            raise ValueError("tool_calls must be a list")
        message["tool_calls"] = list(map(_with_parsed_arguments, calls))
        if _JOINS_ARGUMENTS.search(template):
            for call in message["tool_calls"]:
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    return message


def _text_of(content: Any) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        raise ValueError("the content must be a string or a list of parts")
    for part in content:
        if part.get("type") != "text" or not isinstance(part.get("text"), str):
            raise ValueError(f"the model takes only text, and a part of the type '{part.get('type')}' has none")
    return "\n".join(part["text"] for part in content)


def _with_parsed_arguments(call: Any) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError("a tool call needs a function with a name")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        try:
            arguments = json.loads(arguments)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"the arguments of '{function['name']}' are not JSON: {error}") from None
    return {**call, "function": function | {"arguments": arguments}}
