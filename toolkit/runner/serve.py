"""The worker process: `python -m toolkit.runner.serve SCRATCH`.

It reads pickled requests from stdin and writes pickled events to stdout. It is started afresh
rather than by `multiprocessing`, which would rerun an unguarded script or fork OpenMP's threads.
"""

import gc
import os
import pickle
import sys
from pathlib import Path
from typing import Any, BinaryIO

from toolkit.runner.processes import IN_WORKER, die_with_parent, go_first_when_memory_runs_out

__all__ = ["IN_WORKER"]


def main() -> None:
    die_with_parent(Path(sys.argv[1]))
    go_first_when_memory_runs_out()
    requests, events = _take_pipes()

    def send(kind: str, value: Any) -> None:
        events.write(pickle.dumps((kind, value)))
        events.flush()

    gc.disable()  # Importing torch makes little garbage, and looking for it takes a second.
    from toolkit.runner.requests import Server

    server = Server(send)
    gc.enable()
    while True:
        try:
            request = pickle.load(requests)
        except EOFError:
            return
        server.serve(request)


def _take_pipes() -> tuple[BinaryIO, BinaryIO]:
    """Keep the pipes to ourselves, so that a model's `print` or `input` cannot corrupt them."""
    requests, events = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    return requests, events


if __name__ == "__main__":
    main()
