"""OpenAI's own client drives the server, and transformers is the reference."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import openai
import pydantic
import pytest
import torch
from servers import HELLO, NAME, serving
from text_models import MARKERS, chat_tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

GREEDY = {"model": NAME, "temperature": 0, "extra_body": {"repetition_penalty": 1}}
THINK, END_THINK, CALL, _ = (str(chat_tokenizer().token_to_id(marker)) for marker in MARKERS)
SIDE = {
    "type": "object",
    "properties": {"side": {"$ref": "#/$defs/Side"}},
    "required": ["side"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "turn", "parameters": SIDE | {"$defs": {"Side": {"enum": ["l", "r"]}}}}},
    {"type": "function", "function": {"name": "halt"}},
]
PLAIN = {"chat_template_kwargs": {"enable_thinking": False}}


@pytest.fixture(scope="module")
def server(chat_folder, tmp_path_factory):
    """It can import neither torch nor transformers."""
    blockers = tmp_path_factory.mktemp("blockers")
    for name in ("torch", "transformers"):
        (blockers / f"{name}.py").write_text("raise ImportError")
    search_path = os.pathsep.join(filter(None, [str(blockers), os.environ.get("PYTHONPATH")]))
    with serving(chat_folder, environment=os.environ | {"PYTHONPATH": search_path}) as started:
        yield started


@pytest.fixture(scope="module")
def client(server):
    return server.client


@pytest.fixture(scope="module")
def reference(chat_source):
    return AutoTokenizer.from_pretrained(chat_source), AutoModelForCausalLM.from_pretrained(chat_source)


def both_ways(client, **fields):
    """Returns the answer, once the stream has added up to the same."""
    whole = client.chat.completions.create(**fields)
    with client.chat.completions.stream(**fields, stream_options={"include_usage": True}) as stream:
        for _ in stream:
            pass
        streamed = stream.current_completion_snapshot

    def essence(completion):
        return [completion.usage.total_tokens] + [
            (
                choice.finish_reason,
                choice.message.content or "",
                getattr(choice.message, "reasoning_content", None),
                [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or []],
                choice.logprobs and [entry.token for entry in choice.logprobs.content],
            )
            for choice in completion.choices
        ]

    assert essence(whole) == essence(streamed)
    return whole


def test_the_model_is_listed(client):
    assert [(model.id, model.max_model_len) for model in client.models.list()] == [(NAME, 1024)]
    assert client.models.retrieve(NAME).id == NAME


def test_a_greedy_chat_is_that_of_transformers(client, reference):
    tokenizer, model = reference
    prompt = tokenizer.apply_chat_template(HELLO, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    want = model.generate(prompt, max_new_tokens=9, do_sample=False, repetition_penalty=1.0)[0, prompt.shape[1] :]
    parts = [{"role": "user", "content": [{"type": "text", "text": "the cat"}]}]
    answer = both_ways(client, messages=parts, max_completion_tokens=9, logprobs=True, top_logprobs=2, **GREEDY)
    (choice,) = answer.choices
    assert (choice.message.content, choice.finish_reason) == (
        tokenizer.decode(want, skip_special_tokens=True),
        "length",
    )
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (prompt.shape[1], 9)
    rows = model(torch.cat([prompt[0], want])[None]).logits[0, -10:-1].log_softmax(-1).topk(2).values
    got = [[top.logprob for top in entry.top_logprobs] for entry in choice.logprobs.content]
    torch.testing.assert_close(torch.tensor(got), rows, atol=0.02, rtol=0)
    assert (
        b"".join(bytes(entry.bytes) for entry in choice.logprobs.content).decode(errors="replace")
        == choice.message.content
    )


def test_log_likelihoods_match_transformers(client, reference):
    """This is the request that lm-eval's local-completions makes."""
    tokenizer, model = reference
    prompts = [tokenizer.encode(text) for text in ("the cat's hat", "naïve 湖水 " * 30)]
    answer = client.completions.create(prompt=prompts, echo=True, logprobs=1, max_tokens=1, **GREEDY)
    for choice, prompt in zip(answer.choices, prompts, strict=True):
        rows = model(torch.tensor([prompt])).logits[0].log_softmax(-1)
        want = [float(row[token]) for row, token in zip(rows, [*prompt[1:], rows[-1].argmax()], strict=True)]
        assert choice.logprobs.token_logprobs == pytest.approx([None, *want], abs=0.02)
        assert [max(top.values()) for top in choice.logprobs.top_logprobs[1:]] == pytest.approx(
            rows.amax(-1).tolist(), abs=0.02
        )
        assert choice.text.startswith(tokenizer.decode(prompt))
        assert choice.logprobs.text_offset[-1] == len(tokenizer.decode(prompt))


def test_completions_stream_and_stop(client):
    fields = {
        "model": NAME,
        "prompt": ["a", "b"],
        "stop": "de",
        "extra_body": {"structured_outputs": {"regex": "abc(de)f"}},
    }
    whole = client.completions.create(**fields)
    assert [(choice.text, choice.finish_reason) for choice in whole.choices] == [("abc", "stop")] * 2
    chunks = [chunk.choices[0] for chunk in client.completions.create(**fields, stream=True)]
    assert ["".join(chunk.text for chunk in chunks if chunk.index == index) for index in (0, 1)] == ["abc"] * 2


def test_choices_share_their_prompt_and_differ_by_seed(server, client):
    fields = {"model": NAME, "messages": [{"role": "user", "content": "n湖🙂é" * 30}], "max_tokens": 6, "seed": 5}
    before = server.metric("prefix_cache_hits_total")
    answer = client.chat.completions.create(**fields, n=3)
    full_pages = (answer.usage.prompt_tokens - 1) // 64 * 64
    assert server.metric("prefix_cache_hits_total") - before == 2 * full_pages > 0
    assert len({choice.message.content for choice in answer.choices}) == 3
    again = client.chat.completions.create(**fields)
    assert again.choices[0].message.content == answer.choices[0].message.content
    salted = client.chat.completions.create(**fields, extra_body={"cache_salt": "other"})
    assert [one.usage.prompt_tokens_details.cached_tokens for one in (answer, again, salted)] == [0, full_pages, 0]


def test_clients_beyond_the_batch_get_their_own_answers(client):
    def complete(token):
        return (
            client.completions.create(prompt=[5], max_tokens=3, logit_bias={str(token): 100}, **GREEDY).choices[0].text
        )

    with ThreadPoolExecutor(12) as threads:
        texts = list(threads.map(complete, range(70, 82)))
    assert texts == [chat_tokenizer().decode([token] * 3) for token in range(70, 82)]


def test_a_pydantic_model_is_parsed(client):
    class Light(pydantic.BaseModel):
        on: bool

    answer = client.chat.completions.parse(model=NAME, messages=HELLO, response_format=Light, seed=0, extra_body=PLAIN)
    assert isinstance(answer.choices[0].message.parsed, Light)
    closing = {str(chat_tokenizer().token_to_id("}")): 100}
    fields = {"response_format": {"type": "json_object"}, "logit_bias": closing, "extra_body": PLAIN}
    assert json.loads(both_ways(client, model=NAME, messages=HELLO, seed=0, **fields).choices[0].message.content) == {}


def test_reasoning_is_free_and_the_answer_after_it_is_constrained(client):
    letter = str(chat_tokenizer().token_to_id("x"))
    extra = {"chat_template_kwargs": {"enable_thinking": True}, "structured_outputs": {"choice": ["yes"]}}
    fields = {"logit_bias": {letter: 50, END_THINK: 40}, "frequency_penalty": 2, "temperature": 0, "extra_body": extra}
    message = both_ways(client, model=NAME, messages=HELLO, **fields).choices[0].message
    assert (set(message.reasoning_content), message.content) == ({"x"}, "yes")


@pytest.mark.parametrize(
    ("fields", "names"),
    [
        ({"tool_choice": {"type": "function", "function": {"name": "turn"}}}, {"turn"}),
        ({"tool_choice": "required", "parallel_tool_calls": False}, {"turn", "halt"}),
        (
            {
                "tools": [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}],
                "logit_bias": {CALL: 100},
                "parallel_tool_calls": False,
            },
            {"turn"},
        ),
    ],
    ids=["named", "required", "strict"],
)
def test_a_constrained_tool_call_is_valid_and_can_be_answered(fields, names, client):
    fields = {"model": NAME, "messages": HELLO, "tools": TOOLS, "seed": 1, "extra_body": PLAIN} | fields
    (choice,) = both_ways(client, **fields).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name in names) == ("tool_calls", None, True)
    assert json.loads(call.function.arguments) in (
        [{"side": "l"}, {"side": "r"}] if call.function.name == "turn" else [{}]
    )
    messages = [*HELLO, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "done"}]
    assert (
        client.chat.completions.create(model=NAME, messages=messages, tools=TOOLS, max_tokens=1).usage.prompt_tokens
        > 60
    )


def test_text_that_only_begins_like_a_call_is_content(client):
    answer = both_ways(client, messages=HELLO, tools=TOOLS, logit_bias={CALL: 100}, max_tokens=2, **GREEDY)
    assert answer.choices[0].message.content == "<tool_call>" * 2


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"best_of": 3}, "'best_of' is not supported"),
        ({"min_tokens": 3}, "'min_tokens' is not supported"),
        ({"guided_regex": "a"}, "'guided_regex' is not supported"),
        ({"n": 129}, "n: "),
        ({"temperature": -1}, "temperature: "),
        ({"max_tokens": 1024}, "maximum context length is 1024"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"logit_bias": {"99999": 1}}, "outside the vocabulary"),
        ({"stop": ["a"] * 17}, "16 stop strings"),
        ({"seed": 2**70}, "seed"),
        ({"messages": []}, "messages: "),
        ({"messages": [{"role": "narrator", "content": "a"}]}, "no role 'narrator'"),
        (
            {
                "messages": [
                    {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "http://127.0.0.1:9"}}]}
                ]
            },
            "only text",
        ),
        ({"tools": [{"type": "web_search"}]}, r"tools\[0\]"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "pixel"}}}}, "pixel"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"title": "a" * 2**18}}}},
            "262144 bytes",
        ),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_request_is_refused_by_name(fields, message, stream, client):
    with pytest.raises(openai.BadRequestError, match=message) as caught:
        client.chat.completions.create(model=NAME, messages=HELLO, stream=stream, extra_body=fields)
    assert caught.value.type == "invalid_request_error"


def test_fields_that_ask_for_nothing_are_taken(client):
    extra = {"best_of": 1, "user": "me", "anything": None, "top_k": -1, "min_tokens": 1, "ignore_eos": True}
    assert client.chat.completions.create(model=NAME, messages=HELLO, max_tokens=1, extra_body=extra).choices
    with pytest.raises(openai.NotFoundError, match="this server has 'tiny'"):
        client.chat.completions.create(model="other", messages=HELLO)


@pytest.mark.parametrize(
    "body",
    [
        b"{",
        b"[]",
        b"\xff\xfe\xfd",
        b"[" * 100000,
        rb'{"prompt": "\ud800"}',
        rb'{"prompt": "a", "structured_outputs": {"regex": "\ud800"}}',
        b'{"prompt": [], "n": NaN}',
        b'{"prompt": [[]]}',
    ],
    ids=range(8),
)
def test_a_damaged_body_gets_an_error_in_the_same_form(body, server):
    response = server.http.post("/v1/completions", content=body, headers={"content-type": "application/json"})
    assert (response.status_code, response.json()["error"]["type"]) == (400, "invalid_request_error")


def test_text_is_tokenized_and_back(server):
    tokens = server.http.post("/tokenize", json={"prompt": "naïve 湖"}).json()["tokens"]
    assert tokens == chat_tokenizer().encode("naïve 湖").ids
    assert server.http.post("/detokenize", json={"tokens": tokens}).json() == {"prompt": "naïve 湖"}


@pytest.mark.parametrize("fields", [{}, {"tools": TOOLS} | PLAIN, {"add_generation_prompt": False}], ids=range(3))
def test_a_chat_is_tokenized_as_in_transformers(fields, server, reference):
    variables = {"add_generation_prompt": True} | fields | fields.get("chat_template_kwargs", {})
    want = reference[0].apply_chat_template(HELLO, return_dict=False, **variables)
    body = {"messages": HELLO, "continue_final_message": False} | fields
    assert server.http.post("/tokenize", json=body).json()["tokens"] == want
    assert server.http.post("/v1/chat/completions/render", json=body | {"stream": True}).json() == {"token_ids": want}


def test_each_prompt_is_rendered(server, reference):
    prompts = ["the cat", "naïve 湖"]
    rendered = server.http.post("/v1/completions/render", json={"prompt": prompts}).json()
    assert rendered == [{"token_ids": tokens} for tokens in reference[0](prompts).input_ids]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({}, "either a prompt or messages"),
        ({"prompt": "a", "messages": HELLO}, "either a prompt or messages"),
        ({"prompt": "a", "tools": TOOLS}, "tools needs messages"),
        ({"messages": HELLO, "add_special_tokens": True}, "add_special_tokens must be false"),
        ({"messages": HELLO, "continue_final_message": True}, "continue_final_message"),
        ({"messages": [{"content": "a"}]}, "needs a role"),
    ],
    ids=range(6),
)
def test_what_cannot_be_tokenized_is_refused(body, cause, server):
    response = server.http.post("/tokenize", json=body)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]
