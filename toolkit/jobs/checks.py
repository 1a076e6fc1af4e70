"""Finds the cases and backend options of a form that a sweep would refuse, before it starts.

Only a family's own code knows which parameters go together, and it needs torch. So one process
is kept to answer, until a sweep starts and needs the machine.
"""

import threading
from collections.abc import Iterable
from multiprocessing.connection import Connection
from typing import Literal

from toolkit.base.errors import UsageError, summarise
from toolkit.base.specs import parse_spec, parse_value
from toolkit.jobs.job import fork
from toolkit.runner.processes import Ended, Process, Supervisor

Kind = Literal["case", "backend"]

_PATIENCE_S = 300
_MOST_REMEMBERED = 20_000


class Checker:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._verdicts: dict[tuple[Kind, str], str] = {}
        self._running: tuple[Supervisor, Process] | None = None

    def problems(self, kind: Kind, specs: Iterable[str]) -> dict[str, str]:
        """Map each illegal spec to the reason. One that cannot be checked is left to the sweep."""
        found = {}
        for spec in specs:
            with self._lock:
                if (key := (kind, spec)) not in self._verdicts:
                    if len(self._verdicts) >= _MOST_REMEMBERED:
                        self._verdicts.clear()
                    self._verdicts[key] = self._ask(key)
                found[spec] = self._verdicts[key]
        return {spec: problem for spec, problem in found.items() if problem}

    def close(self) -> None:
        with self._lock:
            self._stop()

    def _ask(self, question: tuple[Kind, str]) -> str:
        if not self._running:
            supervisor = Supervisor()
            self._running = supervisor, fork(supervisor, f"{__name__}:serve")
        process = self._running[1]
        process.send(question)
        try:
            answer: str | None = process.receive(_PATIENCE_S)
        except Ended:
            answer = None
        if answer is None:
            self._stop()
        return answer or ""

    def _stop(self) -> None:
        if self._running:
            self._running[0].close()
            self._running = None


CHECKER = Checker()


def serve(channel: Connection) -> None:
    """The checking process's own side."""
    while True:
        channel.send(find_problem(*channel.recv()))


def find_problem(kind: Kind, spec: str) -> str:
    """Nobody has pressed Start yet, so this opens no file and allocates no tensor's data."""
    import torch

    from toolkit.backends.registry import find_backend
    from toolkit.base.limits import NoRoom
    from toolkit.cases.catalog import build_case, family_kinds

    try:
        if kind == "backend":
            find_backend(spec)
        else:
            family, texts = parse_spec(spec)
            kinds = family_kinds(family)
            params = {key: parse_value(text, kinds.get(key, ())) for key, text in texts.items()}
            with torch.device("meta"):
                build_case(family, spec, **params)
    except NoRoom:  # The memory may be free by the time of the sweep.
        pass
    except UsageError as error:
        return str(error).removeprefix(f"Cannot build {spec}: ")
    except Exception as error:  # As for a size beyond 64 bits, which would end the whole sweep.
        return summarise(error)
    return ""
