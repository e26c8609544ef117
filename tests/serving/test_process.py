"""A model in a process that exits with busy threads, forks, or copies objects."""

import copy
import json
import pickle
import sys
from pathlib import Path

import pytest
from commands import output_of
from models import is_greedy

import mpkc
from mpkc.errors import InputError

BUSY = """
import json, os, signal, sys, threading
import mpkc

model = mpkc.load(sys.argv[1], step_rows=1, deadline=120)
shared = model.submit(mpkc.Request([4], 70))

def append():
    with model.sequence() as sequence:
        sequence.logits([1, 2, 3])

def repeat(call, started):
    started.set()
    while True:
        call()

def start(*calls):
    for call in calls:
        threading.Thread(target=repeat, args=(call, started := threading.Event()), daemon=True).start()
        started.wait()

class Slow:
    "It keeps the interpreter finalizing for long enough that every thread asks for the GIL."
    def __del__(self, wait=__import__("time").sleep, generation=shared):
        generation.cancel()
        wait(0.2)

# The threads' frames keep this module's globals alive, so the object lives in another module.
json.slow = Slow()
start(lambda: model.generate([[5]], 2), lambda: model.run({"input_ids": [[1, 2]]}), append, shared.poll)
"""

FORK = """
sequence, generation = model.sequence(), model.submit(mpkc.Request([1, 2, 3], 3))
uses = [
    lambda: model.generate([[1]]), lambda: model.run({"input_ids": [[1]]}), lambda: model.stream([1]),
    lambda: model.serve([]), model.sequence, model.statistics, model.follow, lambda: len(sequence),
    lambda: sequence.append([1]), lambda: sequence.generate([1]), generation.poll, generation.result,
]
generation._lock.acquire()  # This stands for a poll that another thread is in at the fork.
if not os.fork():
    signal.alarm(60)
    for use in uses:
        try:
            use()
            os._exit(1)
        except mpkc.MpkcError as error:
            assert "forked" in str(error)
    generation.cancel(), sequence.close(), model.close()
    del uses, generation, sequence, model
    sys.exit(0)
assert os.wait()[1] == 0
print(json.dumps(generation.result()))
"""


def python(script, folder):
    return output_of(sys.executable, "-W", "ignore::DeprecationWarning", "-c", script, folder, timeout=200)


def test_python_exits_while_daemon_threads_are_in_calls(decoder_folder):
    assert python(BUSY, decoder_folder) == ""


@pytest.mark.thorough
def test_python_exits_while_a_daemon_thread_converts_tensors(decoder_folder):
    """mpkc calls PyTorch to make the tensor contiguous, and PyTorch releases the GIL."""
    convert = """
import torch
from mpkc.support.arguments import as_tensor
tensor = torch.zeros(999, 999).T
start(lambda: as_tensor("x", tensor))
"""
    assert python(BUSY + convert, decoder_folder) == ""


def test_a_forked_child_is_refused_and_harms_no_one(decoder, decoder_folder):
    assert is_greedy(decoder, [1, 2, 3], json.loads(python(BUSY + FORK, decoder_folder)))


def test_the_library_refuses_a_forked_child(decoder, decoder_folder, tmp_path):
    source, library = Path(__file__).parents[1] / "native/fork_client.c", decoder_folder / "libmodel.so"
    output_of("cc", "-std=c99", source, f"-I{decoder_folder}/include", library, "-o", tmp_path / "client")
    message, tokens = output_of(tmp_path / "client", decoder_folder, timeout=200).splitlines()
    assert "forked" in message
    assert is_greedy(decoder, [1, 2, 3], list(map(int, tokens.split())))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickle.dumps])
def test_a_copy_is_refused_and_leaves_the_original(duplicate, decoder, decoder_folder):
    with mpkc.load(decoder_folder) as model, model.sequence() as sequence:
        generation = sequence.submit(request := mpkc.Request([1, 2, 3], 2))
        for original in (model, sequence, generation):
            with pytest.raises(InputError, match=f"{type(original).__name__} can't be copied or pickled"):
                duplicate(original)
        assert duplicate(request)
        assert is_greedy(decoder, [1, 2, 3], generation.result())
