"""Defines the command line. Results go to stdout, and notices and errors to stderr."""

import os
from typing import Any

import click

from mpkc.cli.bench import bench
from mpkc.cli.chat import chat
from mpkc.cli.compile import build, compile
from mpkc.cli.generate import generate
from mpkc.cli.inspect import inspect
from mpkc.cli.install import config, doctor
from mpkc.cli.progress import reporting
from mpkc.cli.run import run
from mpkc.cli.serve import serve
from mpkc.cli.tune import tune
from mpkc.cli.verify import verify
from mpkc.errors import MpkcError


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        try:
            with reporting(context.params["verbose"]):
                return super().invoke(context)
        except (click.ClickException, click.Abort, click.exceptions.Exit, BrokenPipeError):
            raise
        except (MpkcError, OSError) as error:
            raise click.ClickException(str(error)) from error
        except MemoryError as error:
            raise click.ClickException(f"the host is out of memory: {error}") from error
        except Exception as error:
            if os.environ.get("MPKC_TRACEBACK"):
                raise
            raise click.ClickException(f"a fault in mpkc: {error!r}; MPKC_TRACEBACK=1 shows where") from error


@click.group(
    cls=_Commands,
    commands=[compile, build, inspect, run, generate, chat, serve, verify, bench, tune, doctor, config],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.version_option(package_name="mpkc")
@click.option("-v", "--verbose", is_flag=True, help="Print each step of the work on a line of its own, as a log needs.")
def main(verbose: bool) -> None:
    """Compiles an exported PyTorch or ONNX model into one persistent CUDA kernel, and runs it."""
