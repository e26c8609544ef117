from typing import Any

import numpy as np
from numpy.typing import NDArray

HEADER: np.dtype[np.void]
SECTIONS: dict[str, np.dtype[Any]]
BUFFER_KINDS: dict[str, int]
ELEMENTS: dict[str, int]
MAGIC: bytes
FORMAT_VERSION: int
CHECKSUM_START: int
NONE: int
MAX_ROWS: int
MAX_ROW_RANK: int
MAX_OPERANDS: int
MAX_PORTS: int
MAX_STOP_TOKENS: int
KV_PAGE_POSITIONS: int

def read_blob(path: str) -> dict[str, NDArray[Any]]: ...
def checksum(data: NDArray[np.uint8], offset: int) -> int: ...
def shape_of(capsule: object) -> list[int]: ...
def build_library(
    folder: str,
    compile: list[str],
    link: list[str],
    sources: list[str],
    include_folders: list[str],
    output: str,
    cache: str,
) -> int: ...

class Model:
    def __init__(
        self,
        library: str,
        folder: str,
        weights: dict[str, object],
        device: int,
        deadline_ms: int,
        jitter_seed: int,
        loads_in_flight: int,
    ) -> None: ...
    def describe(self) -> dict[str, Any]: ...
    def run(self, tensors: dict[str, object], stream: int) -> None: ...
    def submit(self, tokens: list[int], max_new_tokens: int, stop_tokens: list[int], ignore_eos: bool) -> int: ...
    def advance(self, max_steps: int) -> None: ...
    def poll(self, request: int) -> tuple[list[int], int]: ...
    def cancel(self, request: int) -> None: ...
