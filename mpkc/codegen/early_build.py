"""Compiles a model's kernel into the object cache while its tasks are ordered and its weights are copied."""

import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Self

from mpkc.codegen import source, toolchain
from mpkc.ir.plan import Kernels


class EarlyBuild:
    """The final build looks its objects up by their source, so this only decides how soon they are ready."""

    def __init__(self, library: str) -> None:
        self._library = library
        self._thread = ThreadPoolExecutor(1)
        self._compilation: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown()

    def start(self, kernels: Kernels) -> None:
        arch, ranks = kernels.target.arch, kernels.graph.ranks
        variants = source.Variants(kernels)

        def compile_objects() -> None:
            with tempfile.TemporaryDirectory(prefix="mpkc-") as folder:
                source.write_source(Path(folder), kernels, variants, toolchain.one_command(arch, self._library, ranks))
                toolchain.build_library(Path(folder), arch, None, ranks)

        self._compilation = self._thread.submit(compile_objects)

    def wait(self) -> None:
        # After an OSError, such as a full temporary folder, the final build compiles in the output folder.
        if self._compilation and (error := self._compilation.exception()) and not isinstance(error, OSError):
            raise error
