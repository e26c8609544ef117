"""The output folder. Its manifest lists the files that mpkc wrote, and no other file is ever replaced or deleted."""

import fcntl
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from mpkc.errors import ArtifactError, BuildError
from mpkc.support.files import replacing

MANIFEST = "manifest.json"
_SCRATCH = ".mpkc-staging-"


def read_manifest(folder: Path) -> dict[str, Any]:
    if "staged" in (manifest := _parse_manifest(folder)):
        with suppress(OSError), _locked(folder):
            _settle(folder)
        if "staged" in (manifest := _parse_manifest(folder)):
            raise ArtifactError(f"a compile into {folder} was cut short, and can't be finished; compile again")
    return manifest


def _parse_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    try:
        manifest: dict[str, Any] = json.loads(path.read_bytes())
        names = [manifest["library"], manifest.get("staged", ""), *manifest["files"]]
        inside = not any(Path(name).is_absolute() or ".." in Path(name).parts for name in names)
        if manifest["generator"] == "mpkc" and inside and {"arch", "build_id"} <= manifest.keys():
            return manifest
    except OSError as error:
        raise ArtifactError(f"{folder} is not a compiled model: can't read {path}: {error.strerror}") from error
    except (ValueError, KeyError, TypeError):
        pass
    raise ArtifactError(f"{path} is damaged, or was not written by mpkc")


def add_file(folder: Path, name: str) -> None:
    with _locked(folder):
        _settle(folder)
        manifest = _parse_manifest(folder)
        _write_manifest(folder, manifest | {"files": sorted({*manifest["files"], name})})


def _write_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    with replacing(folder / MANIFEST) as partial:
        partial.write_text(json.dumps(manifest, indent=1) + "\n")


def files_in(folder: Path) -> list[str]:
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def own_files(folder: Path) -> set[str]:
    try:
        return {MANIFEST, *_parse_manifest(folder)["files"]}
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
        with ExitStack() as stack:
            folder.mkdir(parents=True, exist_ok=True)
            with _locked(folder):
                _settle(folder)
                _sweep(folder)
                scratch = Path(tempfile.mkdtemp(prefix=_SCRATCH, dir=folder))
                stack.enter_context(_locked(scratch))
            try:
                yield scratch
            finally:
                with _locked(folder):
                    _settle(folder)
                shutil.rmtree(scratch, ignore_errors=True)
    except OSError as error:
        raise BuildError(f"can't write to {folder}: {error.strerror or error}") from error
    finally:
        for path in created:
            with suppress(OSError):
                path.rmdir()


def publish(scratch: Path, folder: Path, manifest: dict[str, Any]) -> None:
    """One rename decides it: from then on, whoever next opens the folder finishes the moves."""
    names = files_in(scratch)
    _write_manifest(scratch, manifest | {"files": names})
    with _locked(folder):
        _settle(folder)
        require_writable(folder, names)
        for name in names:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
        known = sorted({*names, *own_files(folder)} - {MANIFEST})
        _write_manifest(folder, manifest | {"files": known, "staged": scratch.name})
        _settle(folder)


def _settle(folder: Path) -> None:
    """Moves a build that has been published into place, if that is still to do. It needs the folder's lock."""
    try:
        journal = _parse_manifest(folder)
        scratch = folder / journal["staged"]
        names = _parse_manifest(scratch)["files"]
    except (ArtifactError, KeyError):
        return
    for name in journal["files"]:
        if name not in names:
            (folder / name).unlink(missing_ok=True)
        elif (scratch / name).exists():
            (scratch / name).replace(folder / name)
    (scratch / MANIFEST).replace(folder / MANIFEST)


def _sweep(folder: Path) -> None:
    """Deletes what killed compiles left. It needs the folder's lock, and a live compile holds that of its scratch."""
    for partial in folder.glob(f".mpkc-*-{MANIFEST}"):
        partial.unlink(missing_ok=True)
    for scratch in folder.glob(f"{_SCRATCH}*/"):
        with suppress(OSError), _locked(scratch, fcntl.LOCK_NB) as is_abandoned:
            if is_abandoned:
                shutil.rmtree(scratch)


@contextmanager
def _locked(folder: Path, flags: int = 0) -> Iterator[bool]:
    """Whether it got the lock. Some network file systems have none."""
    descriptor, has_lock = os.open(folder, os.O_RDONLY), False
    try:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | flags)
            has_lock = True
        yield has_lock
    finally:
        os.close(descriptor)
