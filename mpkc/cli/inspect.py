import json
from pathlib import Path

import click

from mpkc.cli.common import PATH, json_option, whole_file
from mpkc.errors import InputError


@click.command()
@click.argument("path", metavar="graph.bin", type=PATH)
@json_option
@click.option("--full", is_flag=True, help="With --json, list every task and event.")
@click.option("--html", metavar="FILE", type=PATH, help="Write a page of the operators, tasks, events and queues.")
@click.option("--dot", metavar="FILE", type=PATH, help="Write the operators of the first tGraph for Graphviz.")
@click.option("--bandwidth", metavar="TB/s", type=float, help="For the floor.  [default: that of a card of its arch]")
def inspect(
    path: Path, as_json: bool, full: bool, html: Path | None, dot: Path | None, bandwidth: float | None
) -> None:
    """Describe a graph.bin, or that of an output folder."""
    # The other commands start faster without the compiler's modules.
    from mpkc.tools.inspect.description import describe
    from mpkc.tools.inspect.dot import as_dot
    from mpkc.tools.inspect.page import as_page
    from mpkc.tools.inspect.text import as_text, printable

    if full and not as_json:
        raise InputError("--full goes with --json")
    if bandwidth is not None and not 1e-6 <= bandwidth <= 1e6:
        raise InputError(f"--bandwidth is in TB/s, such as 4.8, and can't be {bandwidth:g}")
    path = path / "graph.bin" if path.is_dir() else path
    description = describe(path, full, bandwidth)
    if any(output and output.exists() and output.samefile(path) for output in (html, dot)):
        raise InputError(f"that would overwrite {path}; name another file")
    if html:
        with whole_file(html) as partial:
            partial.write_text(as_page(description, printable(path.resolve().parent.name)), encoding="utf-8")
    if dot:
        with whole_file(dot) as partial:
            partial.write_text(as_dot(description.steps[0]), encoding="utf-8")
    click.echo(json.dumps(description.summary) if as_json else as_text(description.summary))
