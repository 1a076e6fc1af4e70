import pickle
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import toolkit as tk
from toolkit.base.precisions import PRECISIONS, Precision
from toolkit.cases.frozen import FrozenCase
from toolkit.judge.prepared import PreparedModel
from toolkit.precision import cast

X = torch.linspace(-2, 2, 12).reshape(3, 4)
CPU = torch.device("cpu")
HALF, FULL = torch.float16, torch.float32


@pytest.mark.parametrize(
    ("precision", "linear", "norm"),
    [("fp16", HALF, HALF), ("amp-fp16", FULL, FULL), ("o2-fp16", HALF, FULL), ("tf32", FULL, FULL)],
)
def test_each_recipe_stores_weights_as_it_says_and_leaves_targets_wide(precision, linear, norm):
    target = torch.ones(4)
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4))
    case = tk.Case(model, X, loss=lambda y: target)
    prepared = PreparedModel(FrozenCase.of(case), PRECISIONS[precision], CPU)
    assert [layer.weight.dtype for layer in prepared.model] == [linear, norm]
    assert prepared.loss(None).dtype == FULL


def test_a_new_recipe_is_one_file_that_sweeps_and_inference_both_use(monkeypatch):
    class Recipe(cast.Recipe):
        def transform(self, model):
            return nn.Sequential(model, nn.ReLU())

    monkeypatch.setitem(sys.modules, "toolkit.precision.clipped", SimpleNamespace(Recipe=Recipe))
    precision = Precision("clipped", "no negative results", "float32", "float32", 24, "clipped")
    monkeypatch.setattr("toolkit.deploy.settings.find_precision", lambda name: precision)
    prepared = PreparedModel(FrozenCase.of(tk.Case(torch.neg, X)), precision, CPU)
    fast = tk.inference(torch.neg, backend="eager", precision="clipped")
    assert torch.equal(prepared.module(X), (-X).relu())
    assert torch.equal(fast(X), (-X).relu())
    assert pickle.loads(pickle.dumps(precision)) == precision
