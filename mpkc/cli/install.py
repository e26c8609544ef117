"""The commands that describe this installation."""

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
    for own in [] if as_json else findings:
        click.echo(f"{'missing' if own.remedy else 'ok':9}{own.name:15}{own.found}")
        if own.remedy:
            click.echo(f"{'':24}It is needed {own.needed_for}: {own.remedy}")
    if lacking := [own.name for own in findings if own.is_essential and own.remedy]:
        raise click.ClickException(f"no model can be built without the {' and the '.join(lacking)}")


@click.command()
@click.option("--cmakedir", is_flag=True, help="The folder of the CMake package, for mpkc_DIR.")
@click.option("--includedir", is_flag=True, help="The folder of mpkc.h and mpkc.hpp.")
def config(cmakedir: bool, includedir: bool) -> None:
    """Print a path for a build system."""
    if cmakedir == includedir:
        raise InputError("give either --cmakedir or --includedir")
    click.echo(ASSETS / ("cmake" if cmakedir else "runtime_cpp/include"))
