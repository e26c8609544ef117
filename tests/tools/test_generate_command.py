"""`mpkc generate`, as a user runs it."""

import json
import re
import shutil

import pytest
from commands import fail, invoke, succeed
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoTokenizer

import mpkc


@pytest.fixture(scope="module")
def chat(arch, decoder_file, decoder_folder, tmp_path_factory):
    """A decoder whose token n is the word "wn", and what it says after "w1 w2"; its third token ends a text."""
    source = tmp_path_factory.mktemp("chat")
    tokenizer = Tokenizer(models.WordLevel({f"w{n}": n for n in range(101)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(source / "tokenizer.json"))
    (tokens,) = mpkc.load(decoder_folder).generate([[1, 2]], 6)
    assert tokens[2] not in tokens[:2]
    (source / "generation_config.json").write_text(json.dumps({"eos_token_id": [tokens[2]]}), "utf-8-sig")
    options = ["--arch", arch, "--max-context", 80, "--max-batch", 4, "--dtype", "fp16"]
    assert succeed("compile", shutil.copy(decoder_file, source), "-o", source / "out", *options) == ""
    return source / "out", tokens


def words(tokens):
    return "".join(f" w{token}" for token in tokens)


def write_requests(folder, requests):
    (folder / "r.jsonl").write_text("\n".join(map(json.dumps, requests)))
    return folder / "r.jsonl"


def objects(printed):
    return [json.loads(line) for line in printed.splitlines()]


def test_generate_continues_a_prompt_to_the_end_of_text(chat):
    folder, tokens = chat
    assert succeed("generate", folder, "--prompt", "w1 w2") == f"w1 w2{words(tokens[:3])}\n"
    assert (
        succeed("generate", folder, "--prompt", "w1 w2", "--ignore-eos", "--max-new-tokens", 6)
        == f"w1 w2{words(tokens)}\n"
    )
    assert succeed("generate", folder, "--prompt", "w1 w2", "--max-new-tokens", 0) == "w1 w2\n"


def test_generate_answers_a_request_file_in_order(chat, tmp_path):
    folder, tokens = chat
    requests = [
        {"tokens": [1, 2], "ignore_eos": True},
        {"prompt": "w1 w2", "temperature": 0, "top_k": 5, "seed": None},
        {"tokens": [1, 2], "stop_tokens": [tokens[0]]},
        {"tokens": [1, 2], "max_new_tokens": 2},
    ]
    (tmp_path / "r.jsonl").write_text("\ufeff" + "\r\n\r\n".join(map(json.dumps, requests)), encoding="utf-8")
    printed = succeed("generate", folder, "--requests", tmp_path / "r.jsonl", "--max-new-tokens", 6, "--json")
    wanted = [(6, "length"), (3, "stop"), (1, "stop"), (2, "length")]
    assert [json.loads(line) for line in printed.splitlines()] == [
        {"tokens": tokens[:count], "finish_reason": reason, "text": words(tokens[:count])} for count, reason in wanted
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{", "line 2: it is not JSON"),
        ("[1]", "line 2: a request must be a JSON object"),
        ("{}", "line 2: a request needs either"),
        ('{"tokens": [1], "max_tokens": 3}', "line 2: the key 'max_tokens' is unknown"),
        ('{"tokens": [1], "max_new_tokens": true}', "line 2: 'max_new_tokens' must be"),
        ('{"prompt": "w1"}', "line 2: a text prompt needs"),
    ],
)
def test_a_line_that_is_not_a_request_is_named_before_any_runs(line, message, decoder_folder, tmp_path):
    (tmp_path / "r.jsonl").write_text(f'{{"tokens": [1]}}\n{line}\n')
    assert message in fail("generate", decoder_folder, "--requests", tmp_path / "r.jsonl")


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n\r\n"), ("utf-16", "\r")])
def test_any_script_in_any_ordinary_file_gives_the_same_tokens(encoding, newline, chat, tmp_path):
    folder, names = (
        shutil.copytree(chat[0], tmp_path / "copy"),
        ["?", "\u540d\u524d", "\u05e9\u05dc\u05d5\u05dd", "\U0001f642"],
    )
    tokenizer = Tokenizer(models.WordLevel({name: n for n, name in enumerate(names)}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    (folder / "tokenizer.json").write_bytes(tokenizer.to_str(pretty=True).replace("\n", newline).encode(encoding))
    # These two separate words, and no lines.
    lines = ["", json.dumps({"prompt": f"{names[1]}\u2028{names[2]}\x85{names[3]}"}, ensure_ascii=False), " ", ""]
    (tmp_path / "r.jsonl").write_bytes(newline.join(lines).encode(encoding))
    printed = succeed("generate", folder, "--requests", tmp_path / "r.jsonl", "--max-new-tokens", 3, "--json")
    assert [answer["tokens"] for answer in objects(printed)] == mpkc.load(folder).generate([[1, 2, 3]], 3)


def test_a_line_in_another_encoding_and_too_many_lines_are_named(decoder_folder, tmp_path):
    (tmp_path / "r.jsonl").write_bytes(b'{"tokens": [1]}\r\n\r\n{"prompt": "caf\xe9"}')
    assert "line 3: it is not UTF-8" in fail("generate", decoder_folder, "--requests", tmp_path / "r.jsonl")
    (tmp_path / "r.jsonl").write_text("{}\n" * (2**20 + 1))
    assert "has 1,048,577 requests" in fail("generate", decoder_folder, "--requests", tmp_path / "r.jsonl")


def test_others_are_answered_beside_a_refused_request(chat, tmp_path):
    folder, tokens = chat
    bad = [
        {"prompt": ""},
        {"tokens": [500]},
        {"tokens": [1] * 81},
        {"tokens": [1], "temperature": -1},
        {"tokens": ["a"]},
    ]
    result = invoke("generate", folder, "--requests", write_requests(tmp_path, [*bad, {"tokens": [1, 2]}]), "--json")
    *refused, good = objects(result.stdout)
    assert (result.exit_code, good["tokens"]) == (1, tokens[:3])
    causes = ["empty", "outside the vocabulary", "--max-context 80", "temperature", "whole number"]
    for line, (answer, cause) in enumerate(zip(refused, causes, strict=True), 1):
        assert (answer["tokens"], answer["finish_reason"]) == ([], "error")
        assert cause in answer["error"]
        assert f"line {line}: {answer['error']}" in result.stderr
    assert "temperature" in fail("generate", folder, "--prompt", "w1", "--temperature", -1)


def test_a_request_file_gives_the_same_draws_twice(decoder_folder, tmp_path):
    path = write_requests(tmp_path, [{"tokens": [1]}] * 6 + [{"tokens": [1], "seed": 2}])
    command = "generate", decoder_folder, "--requests", path, "--json", "--max-new-tokens", 8
    sampling = "--temperature", 1.5, "--top-k", 20, "--top-p", 0.9
    printed = succeed(*command, *sampling)
    assert succeed(*command, *sampling, "--jitter-seed", 1, "--fill", "nan", "--steps-a-launch", 2) == printed
    assert succeed(*command, *sampling, "--seed", 100) != printed
    tokens = [answer["tokens"] for answer in objects(printed)]
    expected = mpkc.load(decoder_folder).generate([[1]] * 6, 8, temperature=1.5, top_k=20, top_p=0.9, seed=0)
    assert tokens == [*expected, expected[2]]


def test_the_first_token_and_the_rest_are_timed_apart(chat):
    command = "generate", chat[0], "--prompt", "w1 w2", "--ignore-eos", "--steps-a-launch", 1
    assert re.search(r"new tokens 32, time to first token [\d.]+ ms, time per token [\d.]+ ms", invoke(*command).stderr)
    many, one = (json.loads(succeed(*command, "--timings", "--max-new-tokens", count)) for count in (32, 1))
    assert min(many["ms_to_first_token"], many["ms_per_token"], one["ms_to_first_token"]) > 0
    assert one["ms_per_token"] is None


TEMPLATE = """{{ bos_token }}
{% for message in messages %}
  {% if message.role == 'tool' %}{{ raise_exception('no tools here') }}{% endif %}
  {% generation %}{{ {'system': 'w10', 'user': 'w11', 'assistant': 'w12'}[message.role] }} {% endgeneration %}
{{ message.content }} {{ eos_token }}
{% endfor %}
{% if add_generation_prompt %}w12{% endif %}"""


@pytest.mark.parametrize("place", ["chat_template.jinja", "tokenizer_config.json"])
def test_the_chat_template_is_applied_as_transformers_does(place, chat, tmp_path):
    folder = shutil.copytree(chat[0], tmp_path / "out")
    assert "no chat template" in fail("generate", folder, "--prompt", "w1", "--chat")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing("w99 $A", special_tokens=[("w99", 99)])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "w99", "eos_token": "w98"}
    (folder / "chat_template.jinja").write_text(TEMPLATE) if "jinja" in place else config.update(chat_template=TEMPLATE)
    (folder / "tokenizer_config.json").write_text(json.dumps(config))

    messages = [{"role": "system", "content": "w5"}, {"role": "user", "content": "w1 w2"}]
    prompt = AutoTokenizer.from_pretrained(folder).apply_chat_template(messages, add_generation_prompt=True)[
        "input_ids"
    ]
    assert prompt == [99, 10, 5, 98, 11, 1, 2, 98, 12]
    (answer,) = mpkc.load(folder).generate([prompt], 8)
    options = "--max-new-tokens", 8
    assert succeed("generate", folder, "--prompt", "w1 w2", "--system", "w5", *options) == words(answer)[1:] + "\n"
    path = write_requests(tmp_path, [{"messages": messages}])
    assert json.loads(succeed("generate", folder, "--requests", path, "--json", *options))["tokens"] == answer
    for bad, cause in (([{"role": "tool", "content": ""}], "no tools here"), (["w1"], "a 'role' and a 'content'")):
        assert cause in fail("generate", folder, "--requests", write_requests(tmp_path, [{"messages": bad}]))


def test_others_are_answered_beside_text_that_has_no_tokens(chat, tmp_path):
    folder = shutil.copytree(chat[0], tmp_path / "out")
    (folder / "chat_template.jinja").write_text("{{ messages[0].content + ' w2' }}")
    good = {"messages": [{"role": "user", "content": "w1"}]}
    requests = [{"prompt": "\ud800"}, good, {"messages": [{"role": "user", "content": None}]}, {"messages": []}, good]
    result = invoke("generate", folder, "--requests", write_requests(tmp_path, requests), "--json")
    answers = objects(result.stdout)
    assert result.exit_code == 1
    assert [answer["tokens"] for answer in answers] == [[], chat[1][:3], [], [], chat[1][:3]]
    for line, cause in ((1, "Unicode"), (3, "chat template"), (4, "'messages' must be")):
        assert answers[line - 1]["finish_reason"] == "error"
        assert re.search(f"line {line}: .*{cause}", result.stderr)


def test_the_printed_stream_is_the_text_of_the_json(chat, tmp_path):
    """The answer is an escape sequence, which click would strip in a pipe, and then half a character."""
    folder, tokens = shutil.copytree(chat[0], tmp_path / "out"), chat[1]
    pieces = {n: f"w{n}" for n in range(101)} | {tokens[1]: "\x1b[1m", tokens[2]: "<0xE6>"}
    tokenizer = Tokenizer(models.WordLevel({piece: n for n, piece in pieces.items()}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.decoder = decoders.ByteFallback()
    tokenizer.save(str(folder / "tokenizer.json"))
    prompt = f"{pieces[1]} {pieces[2]}"
    command = "generate", folder, "--prompt", prompt, "--steps-a-launch", 1
    expected = tokenizer.decode(tokens[:3])
    assert expected.endswith("\x1b[1m\ufffd")
    assert json.loads(succeed(*command, "--json"))["text"] == expected
    assert succeed(*command) == f"{prompt}{expected}\n"


@pytest.mark.parametrize(("template", "cause"), [("{% if %}", "is damaged"), ("{{ messages.pop() }}", "unsafe")])
def test_a_template_that_is_damaged_or_leaves_the_sandbox(template, cause, chat, tmp_path):
    folder = shutil.copytree(chat[0], tmp_path / "out")
    (folder / "chat_template.jinja").write_text(template)
    assert cause in fail("generate", folder, "--prompt", "w1", "--chat")
