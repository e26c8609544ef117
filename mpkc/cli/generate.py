import json
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import click

from mpkc.arguments import nth_seed
from mpkc.cli.answer import Answer, describe_times
from mpkc.cli.common import PATH, json_option, load_options, loaded
from mpkc.cli.requests import SOURCES, Fields, read_requests
from mpkc.cli.text import Text
from mpkc.errors import InputError
from mpkc.generation import Request
from mpkc.model import Model

DEFAULTS = ("max_new_tokens", "ignore_eos", "temperature", "top_k", "top_p", "seed")


@dataclass(frozen=True)
class _Question:
    request: Request
    continued: list[int]  # the tokens whose text the answer's goes on from


@click.command()
@click.option("--prompt", help="Text to continue.")
@click.option("--requests", "requests_path", metavar="FILE.jsonl", type=PATH, help="One request a line.")
@click.option("--chat", is_flag=True, help="Take each prompt for a user's message, under the model's chat template.")
@click.option("--system", metavar="TEXT", help="A system message before it; implies --chat.")
@click.option("--max-new-tokens", default=32, help="For each request that doesn't say, as are the next five.")
@click.option("--ignore-eos", is_flag=True, help="Go on past the model's end-of-text tokens.")
@click.option("--temperature", default=0.0, help="0 takes the best token.")
@click.option("--top-k", default=0, help="Draw from this many tokens; 0 for all.")
@click.option("--top-p", default=1.0, help="Draw from the most likely tokens that hold this share.")
@click.option("--seed", type=int, help="Of the first request; the next count up.  [default: random; 0 for a file]")
@json_option
@click.option("--timings", is_flag=True, help="Print JSON, with each request's times.")
@load_options
def generate(
    folder: Path,
    prompt: str | None,
    requests_path: Path | None,
    chat: bool,
    system: str | None,
    as_json: bool,
    timings: bool,
    **options: Any,
) -> None:
    """Continue prompts with a compiled decoder."""
    if (prompt is None) == (requests_path is None):
        raise InputError("pass either --prompt or --requests")
    text, defaults = Text(folder), Request([], **{name: options.pop(name) for name in DEFAULTS})
    first_seed = defaults.seed if defaults.seed is not None else 0 if requests_path else secrets.randbits(64)
    chat = chat or system is not None

    def make(index: int, fields: Fields) -> _Question:
        if chat and "prompt" in fields:
            turns = {"system": system, "user": fields.pop("prompt")}
            fields["messages"] = [{"role": role, "content": said} for role, said in turns.items() if said is not None]
        kind = next(key for key in SOURCES if key in fields)
        tokens = fields.pop(kind) if kind == "tokens" else text.encode(fields.pop(kind))
        fields.setdefault("seed", nth_seed(first_seed, index))
        request = replace(defaults, tokens=tokens, **fields)
        return _Question(request, [] if kind == "messages" else tokens)

    def show(question: _Question, answer: Answer) -> None:
        result: dict[str, Any] = {"tokens": answer.tokens, "finish_reason": answer.finish_reason}
        if text.tokenizer:
            result["text"] = text.decoder_after(question.continued)(answer.tokens) if answer.tokens else ""
        if answer.error:
            result["error"] = answer.error
        if timings:
            result |= {"ms_to_first_token": answer.ms_to_first_token, "ms_per_token": answer.ms_per_token}
        click.echo(json.dumps(result) if as_json or timings else result.get("text", " ".join(map(str, answer.tokens))))

    questions = read_requests(requests_path, make) if requests_path else {"--prompt": make(0, {"prompt": prompt})}
    with loaded(folder, **options) as model:
        if not model.is_decoder:
            raise InputError("generate needs a decoder; `mpkc run` runs this model")
        if prompt is None or as_json or timings:
            answers = _in_order(model, list(questions.values()), show)
        else:
            (question,) = questions.values()
            answers = [_stream(model, question.request, "" if chat else prompt, text.decoder_after(question.continued))]
    if any(answer.tokens for answer in answers):
        click.echo(f"mpkc: {describe_times(answers)}", err=True)
    if failures := [f"{place}: {own.error}" for place, own in zip(questions, answers, strict=True) if own.error]:
        raise click.ClickException("\n".join(failures))


def _stream(model: Model, request: Request, lead: str, decode: Callable[[list[int]], str]) -> Answer:
    answer = Answer(time.perf_counter())
    for update in model.serve([request], keep_going=True):
        answer.add(update)
        if answer.tokens or not answer.error:
            click.echo(lead + decode(update.tokens), nl=bool(update.finish_reason))
            lead = ""
    return answer


def _in_order(model: Model, questions: list[_Question], show: Callable[[_Question, Answer], None]) -> list[Answer]:
    """Shows each as soon as it and all before it have ended."""
    start, shown = time.perf_counter(), 0
    answers = [Answer(start) for _ in questions]
    for update in model.serve([question.request for question in questions], keep_going=True):
        answers[update.index].add(update)
        while shown < len(answers) and answers[shown].finish_reason:
            show(questions[shown], answers[shown])
            shown += 1
    return answers
