"""Manages the processes of a tensor-parallel model. Either a launcher such as torchrun starts them, or rank 0 does."""

import hashlib
import json
import os
import subprocess
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from mpkc.errors import InputError

# torchrun, Open MPI and MPICH each set variables for the rank, for the world size, and for the job's identity.
LAUNCHERS = (
    ("RANK", "WORLD_SIZE", ("MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT")),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid")),
    ("PMI_RANK", "PMI_SIZE", ()),
)
LOCAL_SIZES = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
EXIT_SECONDS = 2  # A follower gets this long to exit before it is killed.


class Place(NamedTuple):
    group: str
    rank: int


def launched_place(ranks: int) -> Place | None:
    for rank, size, job in LAUNCHERS:
        if not os.environ.get(rank, "").isdecimal() or os.environ.get(size, "1") == "1":
            continue
        if os.environ[size] != str(ranks):
            raise InputError(f"the model was compiled with --tp {ranks}, and {size} says {os.environ[size]} processes")
        if any(os.environ.get(name, str(ranks)) != str(ranks) for name in LOCAL_SIZES):
            raise InputError("the ranks of a model must all be on one machine")
        names = [os.environ[name] for name in job if name in os.environ] or [str(os.getppid())]
        return Place(hashlib.sha256(repr(names).encode()).hexdigest()[:32], int(os.environ[rank]))
    return None


class Followers:
    """Holds the processes that rank 0 started. They exit when rank 0's handle is gone, because their sockets close."""

    def __init__(self) -> None:
        self.processes: list[subprocess.Popen[bytes]] = []
        self._parent = os.getpid()

    def start(self, folder: str, options: Mapping[str, Any]) -> None:
        command = [sys.executable, "-P", "-m", "mpkc.runtime.follower", folder, json.dumps(options)]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        # In a session of their own, Ctrl-C reaches rank 0 alone, which may want to go on.
        self.processes.append(
            subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=2, env=environment, start_new_session=True)
        )

    def end(self, seconds: float = EXIT_SECONDS) -> None:
        if os.getpid() != self._parent:  # A forked child must leave its parent's ranks running.
            return
        for process in self.processes:
            try:
                process.wait(seconds)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
