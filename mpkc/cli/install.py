"""Defines the commands that describe this installation."""

import json
from dataclasses import asdict

import click

from mpkc.cli.common import json_option
from mpkc.errors import InputError
from mpkc.support.files import ASSETS
from mpkc.tools.doctor import examine


@click.command()
@json_option
def doctor(as_json: bool) -> None:
    """Say what this machine has, what it lacks, and how to get that. Fails if no model can be built."""
    findings = examine()
    if as_json:
        click.echo(json.dumps(list(map(asdict, findings))))
    for finding in [] if as_json else findings:
        click.echo(f"{'missing' if finding.remedy else 'ok':9}{finding.name:15}{finding.found}")
        if finding.remedy:
            click.echo(f"{'':24}It is needed {finding.needed_for}: {finding.remedy}")
    if lacking := [finding.name for finding in findings if finding.is_essential and finding.remedy]:
        raise click.ClickException(f"no model can be built without the {' and the '.join(lacking)}")


@click.command()
@click.option("--cmakedir", is_flag=True, help="The folder of the CMake package, for mpkc_DIR.")
@click.option("--includedir", is_flag=True, help="The folder of mpkc.h and mpkc.hpp.")
def config(cmakedir: bool, includedir: bool) -> None:
    """Print a path for a build system."""
    if cmakedir == includedir:
        raise InputError("give either --cmakedir or --includedir")
    click.echo(ASSETS / ("cmake" if cmakedir else "runtime_cpp/include"))
