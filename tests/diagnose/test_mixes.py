import math

import torch
from torch import nn

import toolkit as tk
from toolkit.backends.registry import find_backend
from toolkit.base.precisions import find_precision
from toolkit.cases.frozen import FrozenCase
from toolkit.diagnose.mixes import Aim, choose_by_score, find_mixes
from toolkit.trial.case_cache import CaseCache


def test_the_score_decides_and_a_small_harmless_layer_is_not_kept():
    units = {name: frozenset([name]) for name in "abcdefgh"}
    work = dict.fromkeys(units.values(), 1000) | {units["h"]: 1}
    loads = dict.fromkeys(units.values(), 1.0) | {units["c"]: 50.0}
    scored = []

    def passes(low):
        scored.append(low)
        return units["c"] not in low

    def error(low):
        return math.sqrt(sum(map(loads.get, low)))

    lows = choose_by_score(work, error, passes, most_kept=0.8)
    assert lows[0] == set(work) - {units["c"]}
    assert lows[0] > lows[1] > lows[2]
    assert len(scored) <= 5
    assert choose_by_score(work, error, passes, most_kept=0.1) == []


class Overflowing(nn.Module):
    class Norm(nn.Module):
        def forward(self, x):
            return (x := 300 * x) / x.pow(2).mean(-1, keepdim=True).sqrt()

    def __init__(self):
        super().__init__()
        self.embed, self.norm, self.head = nn.Linear(16, 16), self.Norm(), nn.Linear(16, 4)

    def forward(self, x):
        return self.head(self.norm(self.embed(x)))


def test_a_module_that_overflows_in_fp16_is_kept_by_score_and_by_error():
    data = [torch.randn(16, 16) for _ in range(3)]
    frozen = FrozenCase.of(tk.Case(Overflowing(), data[0], data=data, metric="agreement"))
    how = find_backend("eager"), find_precision("fp16")
    for aim in (Aim(0.05, "score_drop"), Aim(0.01)):
        mixes = find_mixes(CaseCache(frozen, torch.device("cpu")), lambda *_: None, *how, aim)
        assert mixes[0].kept == ("norm",)
