"""The output folder. Its manifest lists the files that mpkc wrote, and no other file is ever replaced or deleted."""

import fcntl
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from mpkc.errors import ArtifactError, BuildError

MANIFEST = "manifest.json"


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    try:
        manifest: dict[str, Any] = json.loads(path.read_bytes())
        names = [manifest["library"], *manifest["files"]]
        inside = not any(Path(name).is_absolute() or ".." in Path(name).parts for name in names)
        if manifest["generator"] == "mpkc" and inside and {"arch", "build_id"} <= manifest.keys():
            return manifest
    except OSError as error:
        raise ArtifactError(f"{folder} is not a compiled model: can't read {path}: {error.strerror}") from error
    except (ValueError, KeyError, TypeError):
        pass
    raise ArtifactError(f"{path} is damaged, or was not written by mpkc")


def write_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    partial = folder / f".mpkc-{os.getpid()}-{MANIFEST}"
    partial.write_text(json.dumps(manifest, indent=1) + "\n")
    partial.replace(folder / MANIFEST)


def files_in(folder: Path) -> list[str]:
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def own_files(folder: Path) -> set[str]:
    try:
        return {MANIFEST, *read_manifest(folder)["files"]}
    except ArtifactError:
        return set()


def require_writable(folder: Path, names: Iterable[str]) -> None:
    own = own_files(folder)
    for name in [MANIFEST, *names]:
        path = folder / name
        blockers = [parent for parent in path.parents if os.path.lexists(parent) and not parent.is_dir()]
        if blockers or (os.path.lexists(path) and (name not in own or path.is_dir())):
            raise BuildError(
                f"{blockers[0] if blockers else path} is in the way, and mpkc didn't write it; "
                "move it, or choose another output folder"
            )


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """A scratch folder on the same file system. What fails in it leaves `folder` as it was."""
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=".mpkc-", dir=folder))
        try:
            yield scratch
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
    except OSError as error:
        raise BuildError(f"can't write to {folder}: {error.strerror or error}") from error
    finally:
        for path in created:
            with suppress(OSError):
                path.rmdir()


def publish(scratch: Path, folder: Path, manifest: dict[str, Any]) -> None:
    names = files_in(scratch)
    lock = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):  # some network file systems have no locks
            fcntl.flock(lock, fcntl.LOCK_EX)
        require_writable(folder, names)
        stale = own_files(folder) - {MANIFEST, *names}
        # If this is cut short, the next compile still knows every file as its own.
        write_manifest(folder, manifest | {"files": sorted([*names, *stale])})
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (scratch / name).replace(folder / name)
        for name in stale:
            (folder / name).unlink(missing_ok=True)
        write_manifest(folder, manifest | {"files": names})
    finally:
        os.close(lock)
