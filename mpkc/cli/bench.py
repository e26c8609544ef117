import json
from pathlib import Path
from typing import Any

import click

from mpkc.cli.common import PATH, json_option, load_options, loaded
from mpkc.errors import InputError
from mpkc.tools.bench import DEFAULT_CONTEXT, time_append, time_generation, time_prefill, time_rounds

COUNT = click.IntRange(min=1)
REPORT = (
    "{ms_per_step:.3f} ms a step ({ms_fastest:.3f} to {ms_slowest:.3f}), {tokens_per_second:,.0f} tokens/s, "
    "{gigabytes_per_second:,.0f} GB/s, at batch {batch} and context {context:.0f}; {device}"
)
PREFILL_REPORT = (
    "{ms_per_step:.3f} ms to the first token ({ms_fastest:.3f} to {ms_slowest:.3f}), "
    "{tokens_per_second:,.0f} tokens/s, at batch {batch} and context {context}; {device}"
)
APPEND_REPORT = PREFILL_REPORT.replace("at batch", "for {append} more tokens at batch")
ROUND_REPORT = (
    "{ms_per_round:.3f} ms a round ({ms_fastest:.3f} to {ms_slowest:.3f}), {tokens_per_second:,.0f} tokens/s with "
    "acceptance forced to {tokens_per_round} tokens a round, at batch {batch} and context {context}; {device}"
)
TRACE_ROW = (
    "{operator:22}{count:7}{wait_us:10.2f}{compute_us:10.2f}{path_hand_over_us:12.1f}{path_compute_us:10.1f}"
    "{share:8.1%}  {first}"
)


@click.command()
@click.option("--batch", default=1, help="Requests in a step.")
@click.option("--context", type=int, help="Their length.  [default: 128, or the model's limit]")
@click.option("--longest", type=int, help="The length of one of them, for a skewed batch.")
@click.option("--prefill", is_flag=True, help="Time prompts of that length, up to their first new token.")
@click.option("--append", type=COUNT, metavar="N", help="Time N more prompt tokens on sequences of that length.")
@click.option("--accept", type=COUNT, metavar="N", help="Time rounds of speculation that are forced to give N tokens.")
@click.option("--steps", default=64, type=COUNT, help="In each timed run.")
@click.option("--repeats", type=COUNT, help="Timed runs.  [default: 9; 1 on the emulator]")
@click.option("--temperature", default=0.0, help="With the next four, as for a request.")
@click.option("--top-k", default=0)
@click.option("--top-p", default=1.0)
@click.option("--repetition-penalty", default=1.0)
@click.option("--logprobs", type=int)
@click.option("--alone", is_flag=True, help="Time rank 0 of a split model without the others, whose signals it skips.")
@click.option("--run-ahead/--no-run-ahead", default=True, help="Load a task's weights before its event.")
@click.option(
    "--trace", metavar="FILE", type=PATH, help="Write one more step for Perfetto, and say where its time went."
)
@json_option
@load_options
def bench(
    folder: Path,
    batch: int,
    context: int | None,
    longest: int | None,
    prefill: bool,
    append: int | None,
    accept: int | None,
    steps: int,
    repeats: int | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Time a decoder's generation by the wall clock, embedding and sampling included."""
    if (prefill or append) and longest is not None:
        raise InputError("--longest skews a batch that decodes, so it doesn't go with --prefill or --append")
    if prefill and append:
        raise InputError("--prefill times whole prompts and --append times more tokens after them; choose one")
    if accept and (prefill or append or longest or options["speculate"] == "never"):
        raise InputError("--accept doesn't go with --prefill, --append, --longest or --speculate never")
    given = {
        name: options.pop(name) for name in ("temperature", "top_k", "top_p", "repetition_penalty", "logprobs", "trace")
    }
    with loaded(folder, forced_tokens=accept or 0, **options) as model:
        context = min(DEFAULT_CONTEXT, model.max_context) if context is None else context
        repeats = repeats or (1 if model.is_emulated else 9)
        if prefill:
            report, result = PREFILL_REPORT, time_prefill(model, batch, context, repeats, **given)
        elif append:
            report, result = APPEND_REPORT, time_append(model, batch, context, append, repeats, **given)
        elif accept:
            report, result = ROUND_REPORT, time_rounds(model, batch, context, steps, accept, repeats, **given)
        else:
            report, result = REPORT, time_generation(model, batch, context, steps, repeats, longest, **given)
    click.echo(json.dumps(result) if as_json else report.format_map(result))
    if "trace" in result and not as_json:
        click.echo(_table(result["trace"]))


def _table(trace: dict[str, Any]) -> str:
    lines = [
        f"\nThe traced step took {trace['step_us']:,.1f} microseconds.",
        f"{'':29}{'a task, mean':>20}{'on the critical path':>30}",
        f"{'operator':22}{'count':>7}{'wait':>10}{'compute':>10}{'sync':>12}{'compute':>10}{'share':>8}  first of",
    ]
    for row in trace["operators"]:
        share = (row["path_hand_over_us"] + row["path_compute_us"]) / (trace["step_us"] or 1)
        lines.append(TRACE_ROW.format(share=share, **row))
    return "\n".join(lines)
