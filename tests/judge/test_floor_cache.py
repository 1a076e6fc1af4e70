import pytest
import torch

import toolkit as tk
from toolkit.base.precisions import PRECISIONS
from toolkit.cases.frozen import FrozenCase
from toolkit.judge import oracle


@pytest.fixture
def floor(monkeypatch, tmp_path):
    """A case's floor from a new oracle, and whether noisy runs were made for it."""
    monkeypatch.setenv("OPGAUGE_HOME", str(tmp_path))
    monkeypatch.setattr(oracle, "_WORTH_KEEPING_S", -1)
    made, simulation = [], oracle.NoisyRuns
    monkeypatch.setattr(oracle, "NoisyRuns", lambda *args: made.append(1) or simulation(*args))

    def find(case, precision="fp16"):
        made.clear()
        frozen = FrozenCase.of(case)
        judge = oracle.Oracle(frozen, torch.device("cpu"))
        return judge.floor(frozen.input_sets[0], PRECISIONS[precision]), bool(made)

    return find


def test_a_rerun_gets_the_same_floor_without_the_noisy_runs(floor):
    (case,), (same,) = tk.grid("instance_norm"), tk.grid("instance_norm")
    first, simulated = floor(case)
    assert simulated
    assert floor(same) == (first, False)
    assert floor(case, "bf16")[1]


def test_a_change_that_no_hash_of_the_case_sees_gets_its_own_floor(floor, tmp_path):
    file = tmp_path / "factor"
    case = tk.Case(lambda x: x * float(file.read_text()), torch.randn(100))
    floors = []
    for factor in ("1.1", "1100"):
        file.write_text(factor)
        floors.append(floor(case)[0]["output"].l2)
    assert floors[1] > 500 * floors[0]
