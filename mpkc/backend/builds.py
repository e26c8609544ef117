"""Keeps the backend's output folders, by their build id. They hold none of the module's weights."""

import logging
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from mpkc import api
from mpkc.artifact import folder
from mpkc.codegen.emit import emit
from mpkc.errors import BuildError
from mpkc.ir.plan import Plan
from mpkc.support.files import cache_folder

log = logging.getLogger("mpkc")

LIBRARY = "libmodel.so"


def built_folder(plan: Plan) -> Path:
    root = cache_folder() / "torch"
    try:
        root.mkdir(parents=True, exist_ok=True)
        scratch = Path(tempfile.mkdtemp(prefix=".partial-", dir=root))
    except OSError as error:
        raise BuildError(f"can't write to {root}: {error.strerror}; MPKC_CACHE names another folder") from error
    try:
        emit(plan, scratch, library=LIBRARY, build=False)
        manifest = folder.read_manifest(scratch)
        found = root / str(manifest["build_id"])
        if not all((found / name).is_file() for name in (folder.MANIFEST, LIBRARY, *manifest["files"])):
            log.info("building %s", found)
            api.build(scratch)
            if folder.files_in(found) != folder.files_in(scratch):
                shutil.rmtree(found, ignore_errors=True)
            with suppress(OSError):  # Another process may have been first.
                scratch.rename(found)
        return found
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
