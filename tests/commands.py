"""Runs the command line in this process."""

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
