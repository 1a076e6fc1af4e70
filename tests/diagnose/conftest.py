import contextlib
import uuid
from dataclasses import replace

import pytest
import torch

from toolkit.cases.description import describe
from toolkit.cases.frozen import FrozenCase
from toolkit.diagnose import explaining, repairing
from toolkit.diagnose.targets import loaded
from toolkit.store import database
from toolkit.trial.stages import CaseRunner


class InProcess(contextlib.ExitStack):
    """A session without the five seconds that its worker takes to start, and without timing."""

    def __init__(self, tool, settings, store):
        super().__init__()
        self.run_id, self.store = uuid.uuid4().hex, database.store_path(store)
        self.settings = settings
        database.prepare(self.store)

    def trial(self, case, backend, precision, timed=True):
        frozen = FrozenCase.of(loaded(case), self.settings)
        outcome = CaseRunner(frozen, torch.device("cpu")).run(backend, precision, timed=False)
        names = {"case": case.name, "backend": backend.name, "precision": precision.name}
        keys = {"run_id": self.run_id, "trial_key": uuid.uuid4().hex}
        return replace(outcome, row=outcome.row | names | keys)

    def describe(self, case):
        return describe(case := loaded(case), FrozenCase.of(case))

    def keep(self, outcome):
        database.append(self.store, outcome)

    def call(self, function, case, *args, progress=None):
        frozen = FrozenCase.of(loaded(case), self.settings)
        return function(frozen, torch.device("cpu"), progress or (lambda *_: None), *args)


@pytest.fixture
def in_process(monkeypatch):
    for module in (explaining, repairing):
        monkeypatch.setattr(module, "Session", InProcess)
