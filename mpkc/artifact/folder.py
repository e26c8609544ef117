"""Manages the output folder. Only the files that its manifest lists are ever replaced or deleted."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from mpkc.errors import ArtifactError, BuildError, ModelFileError
from mpkc.support.files import replacing

MANIFEST = "manifest.json"
_REQUIRED_KEYS = {"arch", "build_id", "choices", "dims", "dtype", "experts", "random_weights", "ranks"}
_LOCK = ".mpkc-lock"
_SCRATCH = ".mpkc-staging-"


def read_manifest(folder: Path) -> dict[str, Any]:
    """Writes nothing, unless a published build is not yet in place: then it waits for that move, or completes it."""
    if "staged" in (manifest := _parse_manifest(folder)):
        with suppress(OSError), _locked(folder / _LOCK):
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
        if manifest["generator"] == "mpkc" and inside and manifest.keys() >= _REQUIRED_KEYS:
            return manifest
    except OSError as error:
        raise ArtifactError(f"{folder} is not a compiled model: can't read {path}: {error.strerror}") from error
    except (ValueError, KeyError, TypeError):
        pass
    raise ArtifactError(f"{path} is damaged, or was not written by mpkc")


def add_file(folder: Path, name: str) -> None:
    with _locked(folder / _LOCK):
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
    replaceable = own_files(folder)
    for name in [MANIFEST, *names]:
        path = folder / name
        blockers = [parent for parent in path.parents if os.path.lexists(parent) and not parent.is_dir()]
        if blockers or (os.path.lexists(path) and (name not in replaceable or path.is_dir())):
            raise BuildError(
                f"{blockers[0] if blockers else path} is in the way, and mpkc didn't write it; "
                "move it, or choose another output folder"
            )


@contextmanager
def staging(folder: Path) -> Iterator[Path]:
    """Yields a scratch folder on the same file system. A failure before `publish` leaves `folder` as it was."""
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        with ExitStack() as stack:
            folder.mkdir(parents=True, exist_ok=True)
            with _locked(folder / _LOCK):
                _settle(folder)
                _sweep(folder)
                scratch = Path(tempfile.mkdtemp(prefix=_SCRATCH, dir=folder))
                stack.enter_context(_locked(_lock_of(scratch)))
            try:
                yield scratch
            except OSError as error:
                if source := _unreadable_source(error, folder):
                    raise ModelFileError(f"can't read {source}: {error.strerror}") from error
                raise
            finally:
                with _locked(folder / _LOCK):
                    _settle(folder)
                shutil.rmtree(scratch, ignore_errors=True)
    except OSError as error:
        raise BuildError(f"can't write to {folder}: {error.strerror or error}") from error
    finally:
        for path in created:
            with suppress(OSError):
                path.rmdir()


def _unreadable_source(error: OSError, folder: Path) -> Path | None:
    """A compile writes only inside `folder`, so an error that names just one file elsewhere comes from reading it."""
    if not isinstance(error.filename, str | Path) or error.filename2:
        return None
    path = Path(error.filename)
    return None if path.absolute().is_relative_to(folder.absolute()) else path


def publish(scratch: Path, folder: Path, manifest: dict[str, Any]) -> None:
    """Renaming the manifest commits the build. If this process then dies, the next reader completes the moves."""
    names = files_in(scratch)
    _write_manifest(scratch, manifest | {"files": names})
    with _locked(folder / _LOCK):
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
    """Deletes what killed compiles left. It needs the folder's lock. A live compile holds its scratch folder's lock."""
    for partial in folder.glob(f".mpkc-*-{MANIFEST}"):
        partial.unlink(missing_ok=True)
    for scratch in {path.with_suffix("") for path in folder.glob(f"{_SCRATCH}*")}:
        with suppress(OSError), _locked(_lock_of(scratch), blocking=False):
            shutil.rmtree(scratch)


def _lock_of(scratch: Path) -> Path:
    return scratch.with_suffix(".lock")


@contextmanager
def _locked(path: Path, blocking: bool = True) -> Iterator[None]:
    """Holds a lock, and leaves no file behind. filelock tries again when the file that it has locked is unlinked."""
    with FileLock(path, blocking=blocking):
        try:
            yield
        finally:
            path.unlink(missing_ok=True)
