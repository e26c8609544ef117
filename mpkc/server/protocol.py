"""Defines the bodies of the requests. A field that isn't named here is refused, because it may change the answer."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, StrictInt, model_validator

from mpkc.runtime.request import MAX_TOP_LOGPROBS
from mpkc.server.settings import MAX_CHOICES, MAX_SALT_CHARACTERS

# These describe or route a request, and leave its answer as it is.
_WITHOUT_EFFECT = frozenset(
    (
        "user",
        "metadata",
        "store",
        "service_tier",
        "safety_identifier",
        "prompt_cache_key",
        "prompt_cache_retention",
        "prediction",
        "request_id",
    )
)
# These fields of OpenAI, vLLM and SGLang aren't supported. Clients and routers send them with the values that ask for
# nothing.
_NEUTRAL = {
    "best_of": 1,
    "use_beam_search": False,
    "length_penalty": 1,
    "min_tokens": 0,
    "priority": 0,
    "suffix": "",
    "echo": False,
    "modalities": ["text"],
    "verbosity": "medium",
    "bad_words": [],
    "skip_special_tokens": True,
    "spaces_between_special_tokens": True,
    "include_stop_str_in_output": False,
    "no_stop_trim": False,
    "continue_final_message": False,
    "add_special_tokens": False,
    "include_reasoning": True,
    "separate_reasoning": True,
    "stream_reasoning": True,
    "return_hidden_states": False,
    "return_token_ids": False,
    "return_tokens_as_token_ids": False,
}

TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
Penalty = Annotated[float, Field(ge=-2, le=2)]


class Body(BaseModel):
    """A null stands for a field's default."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False  # It only pads the chunks.


class JsonSchema(Body):
    name: str = ""
    description: str = ""
    json_schema: dict[str, Any] = Field({}, alias="schema")
    strict: bool = True  # A schema is always enforced.


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StructuredOutputs(Body):
    """This is vLLM's own way to ask for structured output."""

    json_schema: dict[str, Any] | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Annotated[list[str], Field(min_length=1)] | None = None


class GenerationRequest(Body):
    """A sampling field that is None takes the model's default."""

    model: str | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, gt=0)
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: dict[str, Annotated[float, Field(ge=-100, le=100)]] = {}
    seed: int | None = None
    stop: str | list[str] = []
    stop_token_ids: list[int] = []
    ignore_eos: bool = False
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    cache_salt: str | None = Field(None, max_length=MAX_SALT_CHARACTERS)

    @model_validator(mode="before")
    @classmethod
    def _without_inert_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given

        def is_inert(key: str, value: Any) -> bool:
            if key == "min_tokens" and given.get("ignore_eos") is True:
                return value == 0 or not (given.get("stop") or given.get("stop_token_ids"))
            return key in _WITHOUT_EFFECT or (key in _NEUTRAL and value == _NEUTRAL[key])

        return {key: value for key, value in given.items() if key in cls.model_fields or not is_inert(key, value)}


class CompletionRequest(GenerationRequest):
    prompt: list[StrictInt] | str | list[list[StrictInt]] | list[str]
    max_tokens: int = Field(16, ge=0)
    logprobs: TopCount | None = None
    echo: bool = False
    add_special_tokens: bool = True


class Function(BaseModel):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(BaseModel):
    type: Literal["function"] = "function"
    function: Function


class NamedTool(Body):
    type: Literal["function"] = "function"
    function: Function


class Chat(Body):
    """These fields decide a chat's prompt."""

    # Templates read keys that no schema lists, and in the order given. So chat/messages.py checks these two.
    messages: list[dict[str, Any]] = Field(min_length=1)
    tools: list[dict[str, Any]] = []
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh"] | None = None


class ChatRequest(GenerationRequest, Chat):
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    parallel_tool_calls: bool = True
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: TopCount = 0


class TokenizeRequest(Chat):
    """It has a prompt or messages. By default, only a prompt gets the tokenizer's special tokens."""

    model: str | None = None
    prompt: str | None = None
    messages: list[dict[str, Any]] = Field([], min_length=1)
    add_special_tokens: bool | None = None
    continue_final_message: Literal[False] = False

    @model_validator(mode="after")
    def _has_one_input(self) -> Self:
        if (self.prompt is None) != bool(self.messages):
            raise ValueError("it needs either a prompt or messages")
        if self.messages and self.add_special_tokens:
            raise ValueError("add_special_tokens must be false for messages, as their template adds those")
        if not self.messages and (given := self.model_fields_set & Chat.model_fields.keys()):
            raise ValueError(f"{min(given)} needs messages")
        return self


class DetokenizeRequest(Body):
    model: str | None = None
    tokens: list[int]
