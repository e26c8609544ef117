"""Rank 0 starts the other ranks here, as `python -m mpkc.runtime.follower FOLDER OPTIONS_JSON`."""

import json
import os
import sys

from mpkc.errors import MpkcError
from mpkc.runtime.loading import load


def main(folder: str, options_json: str) -> None:
    options = json.loads(options_json)
    try:
        with load(folder, **options) as model:
            model.follow()
    except MpkcError as error:
        print(f"mpkc: rank {options['rank']} stops: {error}", file=sys.stderr, flush=True)
        os._exit(1)  # NVSHMEM's exit handlers could wait for a rank that has gone.


if __name__ == "__main__":
    main(*sys.argv[1:])
