"""Runs the command line in this process, and other programs."""

import subprocess

from click.testing import CliRunner

from mpkc.cli import main


def invoke(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def succeed(*arguments):
    result = invoke(*arguments)
    assert result.exit_code == 0, result.stderr
    return result.stdout


def fail(*arguments):
    result = invoke(*arguments)
    assert (result.exit_code, result.stdout) == (1, "")
    assert "a fault in mpkc" not in result.stderr
    return result.stderr


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr
