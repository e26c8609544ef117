import json
import secrets
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from mpkc.artifact.folder import read_manifest
from mpkc.cli.answer import Answer, describe_times
from mpkc.cli.common import PATH, json_option, load_options, loaded
from mpkc.cli.prompts import Question, QuestionMaker
from mpkc.cli.requests import read_requests
from mpkc.errors import InputError
from mpkc.runtime.logprobs import Logprob
from mpkc.runtime.model import Model
from mpkc.runtime.request import Request
from mpkc.runtime.text.stop_strings import AnswerText
from mpkc.runtime.text.tokenizer import Tokenizer

DEFAULTS = ("max_new_tokens", "ignore_eos", "temperature", "top_k", "top_p", "seed")


@click.command()
@click.option("--prompt", help="Text to continue.")
@click.option("--requests", "requests_path", metavar="FILE.jsonl", type=PATH, help="One request a line.")
@click.option("--chat", is_flag=True, help="Take each prompt for a user's message, under the model's chat template.")
@click.option("--system", metavar="TEXT", help="A system message before it; implies --chat.")
@click.option("--max-new-tokens", default=32, help="For each request that doesn't say, as are the next five.")
@click.option("--ignore-eos", is_flag=True, help="Go on past the model's end-of-text tokens.")
@click.option("--temperature", default=0.0, help="0 takes the best token.")
@click.option("--top-k", default=0, help="Sample from this many tokens; 0 for all.")
@click.option("--top-p", default=1.0, help="Sample from the most likely tokens that hold this share.")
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
    # This finishes a compile that was cut short, whose tokenizer may not be in place yet.
    has_drafter = bool(read_manifest(folder).get("drafter"))
    tokenizer = Tokenizer.from_folder(folder)
    defaults = Request([], **{name: options.pop(name) for name in DEFAULTS})
    first_seed = defaults.seed if defaults.seed is not None else 0 if requests_path else secrets.randbits(64)
    chat = chat or system is not None
    as_json = as_json or timings
    make = QuestionMaker(folder, tokenizer, defaults, first_seed, chat, system)

    def show(question: Question, answer: Answer) -> None:
        result: dict[str, Any] = {"tokens": answer.tokens, "finish_reason": answer.finish_reason}
        if tokenizer:
            result["text"] = _text_of(tokenizer, question, answer) if answer.tokens else ""
        for key, logprobs in (("logprobs", answer.logprobs), ("prompt_logprobs", answer.prompt_logprobs)):
            if logprobs:
                result[key] = [logprob and _as_json(logprob) for logprob in logprobs]
        if has_drafter:
            result |= answer.draft_counts._asdict()
        if answer.error:
            result["error"] = answer.error
        if timings:
            result |= {"ms_to_first_token": answer.ms_to_first_token, "ms_per_token": answer.ms_per_token}
        _print(json.dumps(result) if as_json else result.get("text", " ".join(map(str, answer.tokens))))

    questions = read_requests(requests_path, make) if requests_path else {"--prompt": make(0, {"prompt": prompt})}
    if not as_json and all(question.error for question in questions.values()):
        _raise_failures({place: question.error for place, question in questions.items()})
    with loaded(folder, **options) as model:
        if not model.is_decoder:
            raise InputError("generate needs a decoder; `mpkc run` runs this model")
        if prompt is not None and tokenizer and not as_json:
            answers = [_stream(model, tokenizer, questions["--prompt"], "" if chat else prompt)]
        else:
            answers = _in_order(model, list(questions.values()), show)
    if any(answer.tokens for answer in answers):
        click.echo(f"mpkc: {describe_times(answers)}", err=True)
    _raise_failures({place: answer.error for place, answer in zip(questions, answers, strict=True)})


def _text_of(tokenizer: Tokenizer, question: Question, answer: Answer) -> str:
    stop = question.request.stop
    text = AnswerText(tokenizer.detokenizer(question.continued), [stop] if isinstance(stop, str) else stop)
    return text.add(answer.tokens, final=True)


def _as_json(logprob: Logprob) -> dict[str, Any]:
    top = [{"token": token, "logprob": value} for token, value in logprob.top.items()]
    return {"token": logprob.token, "logprob": logprob.logprob, "top_logprobs": top}


def _raise_failures(errors: dict[str, str | None]) -> None:
    if failures := [f"{place}: {error}" for place, error in errors.items() if error]:
        raise click.ClickException("\n".join(failures))


def _print(text: str, newline: bool = True) -> None:
    """Given a string, click would strip escape sequences in a pipe, and fail on what the locale can't encode."""
    click.echo(text.encode(), nl=newline)


def _stream(model: Model, tokenizer: Tokenizer, question: Question, lead: str) -> Answer:
    detokenizer = tokenizer.detokenizer(question.continued)
    answer = Answer(time.perf_counter())
    for update in model.serve([question.request], keep_going=True):
        answer.add(update)
        if answer.tokens or not answer.error:
            has_ended = bool(update.finish_reason)
            _print(lead + detokenizer.decode(update.tokens, final=has_ended), newline=has_ended)
            lead = ""
    return answer


def _in_order(model: Model, questions: list[Question], show: Callable[[Question, Answer], None]) -> list[Answer]:
    """Shows each answer as soon as it and all before it have ended."""
    start = time.perf_counter()
    answers = [Answer(start, finish_reason="error" if item.error else None, error=item.error) for item in questions]
    runnable = [index for index, question in enumerate(questions) if not question.error]
    updates = iter(model.serve([questions[index].request for index in runnable], keep_going=True))
    for question, answer in zip(questions, answers, strict=True):
        while not answer.finish_reason:
            update = next(updates)
            answers[runnable[update.index]].add(update)
        show(question, answer)
    return answers
