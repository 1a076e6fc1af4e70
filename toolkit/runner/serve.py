"""The worker process: `python -m toolkit.runner.serve`.

It reads pickled requests from stdin and writes pickled events to stdout. It is started afresh
rather than by `multiprocessing`, which would rerun an unguarded script or fork OpenMP's threads.
"""

import contextlib
import gc
import os
import pickle
import select
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO

IN_WORKER = "_OPGAUGE_WORKER"


def main() -> None:
    _die_with_parent()
    requests, events = _take_pipes()

    def send(kind: str, value: Any) -> None:
        events.write(pickle.dumps((kind, value)))
        events.flush()

    server = _Server(send)
    while True:
        try:
            request = pickle.load(requests)
        except EOFError:
            return
        send("outcome", server.serve(request))


class _Server:
    def __init__(self, send: Callable[[str, Any], None]) -> None:
        self._send = send
        self._file: Path | None = None
        self._bench: Any = None
        self._warm: set[str] = set()

    def serve(self, request: Any) -> Any:
        import torch

        from toolkit.cases.pickling import import_sources
        from toolkit.errors import summarise
        from toolkit.measure.trial import Bench
        from toolkit.store.schema import Outcome

        device = torch.device(request.settings.device)
        try:
            if device.type == "cuda":
                torch.cuda.set_device(device)
            if request.subject_file != self._file:
                self._bench = None  # Free the last case's references before loading the next.
                with request.subject_file.open("rb") as file:
                    subject = pickle.load(file)
                import_sources(subject.snapshot.sources)
                self._bench, self._file = Bench(subject, request.settings), request.subject_file
            import_sources(request.sources)
            backend = pickle.loads(request.backend)
        except (Exception, SystemExit) as error:
            self._file = None
            message = f"The worker cannot load the trial ({summarise(error)}): check its imports."
            return Outcome({"status": "error", "stage": "setup", "message": message})
        if backend.name not in self._warm:
            self._warm.add(backend.name)
            with contextlib.suppress(Exception):  # The trial will meet it again, and report it.
                backend.warm_up(device)
        if request.without_eager:
            self._bench.forgo_eager(request.precision)
        torch.compiler.reset()  # The first one imports Dynamo, off the trial's clock.
        gc.collect()
        return self._bench.run(backend, request.precision, lambda s: self._send("stage", s))


def _die_with_parent() -> None:
    """Fork a watcher that kills this process group when the parent's end of stdin closes.

    A thread would not do: a kernel that hangs may hold the interpreter's lock.
    """
    if not hasattr(os, "fork") or os.fork():
        return
    os.close(1)
    watcher = select.poll()
    watcher.register(0, select.POLLHUP)
    watcher.poll()
    os.killpg(0, signal.SIGKILL)


def _take_pipes() -> tuple[BinaryIO, BinaryIO]:
    """Keep the pipes to ourselves, so that a model's `print` or `input` cannot corrupt them."""
    requests, events = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    return requests, events


if __name__ == "__main__":
    main()
