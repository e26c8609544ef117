"""Compiles that are killed, run out of room, or meet each other."""

import itertools
import resource
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from models import TOLERANCE, run_plain, save_pt2, sequential, worst_error
from torch import nn

import mpkc
from mpkc.artifact.folder import files_in, read_manifest
from mpkc.errors import BuildError

OPTIONS = {"arch": "host", "dtype": "fp16", "max_batch": 1}
# Dies at the nth rename. It forks, so that one import serves many deaths.
DYING = """
import os, signal, sys, mpkc, mpkc.pipeline, mpkc.frontend.torch.pt2, mpkc.codegen.emit
for line in sys.stdin:
    if not os.fork():
        left = [int(line)]
        def count(event, _):
            left[0] -= event == "os.rename"
            if not left[0]:
                left[0] = -1
                os.kill(os.getpid(), signal.SIGKILL)
        sys.addaudithook(count)
        mpkc.compile(*sys.argv[1:], arch="host", dtype="fp16", max_batch=1)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Two with one kernel."""
    models = [sequential(nn.Linear(300, 200)) for _ in range(2)]
    models[1].layers[0].weight.data.neg_()
    return {save_pt2(model, tmp_path_factory.mktemp("model")): model for model in models}


def which(models, folder):
    x = torch.randn(1, 300)
    with mpkc.load(folder) as ours:
        y = run_plain(ours, x)
    (path,) = (path for path, model in models.items() if worst_error(y, model(x)) < TOLERANCE["fp16"])
    return path


def is_tidy(folder):
    return files_in(folder) == sorted(["manifest.json", *read_manifest(folder)["files"]])


def test_a_killed_compile_leaves_the_old_build_or_the_new(models, tmp_path):
    (old, new), folder = models, tmp_path / "out"
    mpkc.compile(old, folder, **OPTIONS)
    found, pipes = [], {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-Pc", DYING, new, folder], **pipes) as dying:
        for renames in itertools.chain([1, 2, 3, 4], itertools.count(30, 45)):
            print(renames, file=dying.stdin, flush=True)
            status = int(dying.stdout.readline())
            found.append(which(models, folder))
            if status != -signal.SIGKILL:
                break
            if found[-1] == new:
                mpkc.compile(old, folder, **OPTIONS)
    assert (status, found[0], found[-2:]) == (0, old, [new, new])
    assert is_tidy(folder)


def test_a_killed_compiler_leaves_nothing_in_the_cache(tmp_path, monkeypatch):
    """It has written half an object when it dies."""
    compiler, model = tmp_path / "dying++", sequential(nn.Linear(3, 2))
    compiler.write_text(
        '#!/bin/sh\ncase "$*" in *--version*) exec c++ "$@";; esac\n'
        'while [ "$1" != -o ]; do shift; done\necho half > "$2"\necho last words\nkill -KILL $$\n'
    )
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("MPKC_CACHE", str(tmp_path / "cache"))
    with pytest.raises(BuildError, match="ended by signal 9:\nlast words"):
        mpkc.compile(save_pt2(model, tmp_path), tmp_path / "out", **OPTIONS)
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file() and path.stat().st_size]
    assert not (tmp_path / "out").exists()


def test_a_build_says_that_it_needs_sigchld(models, tmp_path):
    handler = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        with pytest.raises(BuildError, match="SIGCHLD is ignored"):
            mpkc.compile(next(iter(models)), tmp_path, **OPTIONS)
    finally:
        signal.signal(signal.SIGCHLD, handler)


@pytest.mark.parametrize("room", [100, 150_000, 300_000])
def test_a_full_disk_leaves_the_old_build(room, models, tmp_path):
    """A limit on a file's size fails the same writes."""
    (old, new), limits = models, resource.getrlimit(resource.RLIMIT_FSIZE)
    folder = mpkc.compile(old, tmp_path / "out", **OPTIONS)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(BuildError):
            mpkc.compile(new, folder, **OPTIONS)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert which(models, folder) == old and is_tidy(folder)


def test_compiles_at_once_leave_one_whole_build(models, tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda path: mpkc.compile(path, tmp_path, **OPTIONS), [*models] * 3))
    assert which(models, tmp_path) in models and is_tidy(tmp_path)
