"""Compiles each grammar in a helper process first, because some overflow llguidance's stack or take it minutes.

A long chain of `$ref`s does, and so does a `const` of -2**63. In the caller's process, that would end every request.
This file is also the helper's program, so it imports nothing of mpkc.
"""

import json
import os
import resource
import signal
import subprocess
import sys
import threading
import weakref
from contextlib import suppress

MAX_CPU_SECONDS = 10
STACK_BYTES = 1 << 20  # Threads have at least twice as much by default, so what passes here has a margin there.

Helper = subprocess.Popen[bytes]


class GrammarTrials:
    """Trials that overlap each have their own helper, so that a slow one delays no other."""

    def __init__(self) -> None:
        self._idle: list[Helper] = []
        weakref.finalize(self, _end_all, self._idle, os.getpid())

    def fault_of(self, grammar: str) -> str | None:
        """Returns why the grammar must not be compiled here. One that is merely invalid has no such fault."""
        helper = self._take_helper()
        assert helper.stdin and helper.stdout
        try:
            with suppress(BrokenPipeError):
                helper.stdin.write(f"{json.dumps([grammar, MAX_CPU_SECONDS])}\n".encode())
                helper.stdin.flush()
            if helper.stdout.readline():
                self._idle.append(helper)
                return None
            status = helper.wait()
        except BaseException:
            _end(helper)
            raise
        _end(helper)
        if status == -signal.SIGPROF:
            return f"it takes llguidance more than {MAX_CPU_SECONDS} seconds"
        if status == -signal.SIGSEGV:
            return "it overflows llguidance's stack, as a long chain of references or a number beyond 64 bits does"
        return f"llguidance's process ended with the status {status}"

    def _take_helper(self) -> Helper:
        with suppress(IndexError):
            while (helper := self._idle.pop()).poll() is not None:
                _end(helper)
            return helper
        # In a session of its own, the helper outlives a Ctrl-C that the caller handles.
        return subprocess.Popen(
            [sys.executable, "-P", __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,
        )


def _end(helper: Helper) -> None:
    with suppress(BrokenPipeError), helper:
        helper.kill()


def _end_all(helpers: list[Helper], parent: int) -> None:
    if os.getpid() == parent:  # A forked child must leave its parent's helpers running.
        for helper in helpers:
            _end(helper)


def _answer_until_input_ends() -> None:
    from llguidance import LLMatcher

    for grammar, seconds in map(json.loads, sys.stdin):
        signal.setitimer(signal.ITIMER_PROF, seconds)
        LLMatcher.validate_grammar(grammar)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(flush=True)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=_answer_until_input_ends).start()
