"""Locates mpkc's own files, and reads and writes a user's files."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from mpkc.errors import ModelFileError, MpkcError

_PACKAGE = Path(__file__).parents[1]
# An installed package holds the templates and the C++ runtime; in a checkout they are beside it.
ASSETS = _PACKAGE if (_PACKAGE / "templates").is_dir() else _PACKAGE.parent
_LFS_POINTER = b"version https://git-lfs"


def cache_folder() -> Path:
    if chosen := os.environ.get("MPKC_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "mpkc")


def refuse_lfs_pointer(path: Path, error: type[MpkcError] = ModelFileError) -> None:
    """A clone without Git LFS has a few lines of text in place of each large file."""
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise error(f"{path} is a Git LFS pointer; `git lfs pull` fetches the file")


def read_text(path: Path) -> str:
    """Decodes the file as its byte-order mark says, else as UTF-8. Any line ending becomes a newline."""
    data = path.read_bytes()
    return data.decode(json.detect_encoding(data)).replace("\r\n", "\n").replace("\r", "\n")


def read_json_object(path: Path, error_class: type[MpkcError] = ModelFileError) -> dict[str, Any]:
    try:
        refuse_lfs_pointer(path, error_class)
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise error_class(f"can't read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise error_class(f"can't read {path}, which is damaged: {error}") from error
    if not isinstance(value, dict):
        raise error_class(f"can't read {path}, which is damaged: it holds no JSON object")
    return value


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path, which replaces `path` atomically if the block succeeds."""
    partial = path.with_name(f".mpkc-{os.getpid()}-{path.name[-50:]}")  # The cut keeps the name within NAME_MAX.
    try:
        yield partial
        partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()
