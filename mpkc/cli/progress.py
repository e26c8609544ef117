"""Shows notices, which are logged as warnings, and the running step, which is logged as info."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    from rich.progress import Progress


def _display() -> "Progress":
    # Only a terminal needs it, and the import would slow the start of every command.
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
    progress = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
    progress.add_task("")
    return progress


class _Reporter(logging.Handler):
    progress: "Progress | None" = None

    def __init__(self, is_verbose: bool) -> None:
        super().__init__()
        self.is_verbose = is_verbose

    def emit(self, record: logging.LogRecord) -> None:
        if self.is_verbose or record.levelno > logging.INFO:
            click.echo(f"mpkc: {record.getMessage()}", file=sys.stderr)  # The display keeps this above itself.
        else:
            self.progress = self.progress or _display()
            self.progress.update(self.progress.task_ids[0], description=record.getMessage())
            self.progress.start()
            self.progress.refresh()

    def clear(self) -> None:
        if self.progress and self.progress.live.is_started:
            self.progress.stop()


@contextmanager
def reporting(is_verbose: bool) -> Iterator[None]:
    """Steps get a line each if `is_verbose`. Otherwise only a terminal shows them, each in place of the last."""
    log, reporter = logging.getLogger("mpkc"), _Reporter(is_verbose)
    level = log.level
    log.addHandler(reporter)
    log.setLevel(logging.INFO if is_verbose or sys.stderr.isatty() else logging.WARNING)
    try:
        yield
    finally:
        reporter.clear()
        log.removeHandler(reporter)
        log.setLevel(level)


def clear_progress() -> None:
    """Call this before printing results."""
    for handler in logging.getLogger("mpkc").handlers:
        if isinstance(handler, _Reporter):
            handler.clear()
