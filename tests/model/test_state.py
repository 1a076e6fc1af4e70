"""Hashing, copying and watching a model whose code is the user's own, at any size."""

import importlib
import os
import subprocess
import sys
import threading
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import toolkit as tk
from toolkit.backends import Backend, Compiled
from toolkit.base.precisions import PRECISIONS
from toolkit.cases.frozen import FrozenCase
from toolkit.judge.prepared import PreparedModel
from toolkit.model import state
from toolkit.model.fingerprint import arrays_in, fingerprint, short_hash
from toolkit.model.state import CapturedState

X = torch.linspace(-2, 2, 12).reshape(3, 4)
CPU = torch.device("cpu")
PACKAGE = """
import collections, threading, torch

SCALE, LOCK, NAMES = 2.0, threading.Lock(), {{"a", "b", "c", "d"}}

class Lazy(collections.OrderedDict):
    def keys(self):
        raise ImportError("loads everything")
    __iter__ = __len__ = items = values = keys

TABLE = Lazy()
TABLE["shift"] = 1.0

def scaled(x):
    with LOCK:
        return x * SCALE + TABLE["shift"] + len(NAMES)

{chain}

class Model(torch.nn.Module):
    @staticmethod
    def activation(x):
        return scaled(x)

    def forward(self, x):
        return self.activation(x)

    def save(self):
        return step0()
"""


class Traced(Backend):
    name = "traced"

    def compile(self, program):
        return Compiled(torch.fx.experimental.proxy_tensor.make_fx(program.module)(*program.args))


@pytest.fixture
def package(tmp_path, monkeypatch):
    """Its `save` leads to 1,000 functions that `forward` never runs."""
    chain = "\n".join(f"def step{i}(): return step{i + 1}()" for i in range(1000))
    (tmp_path / "large_package.py").write_text(PACKAGE.format(chain=chain))
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("large_package")
    del sys.modules["large_package"]


def test_a_large_package_is_followed_only_as_far_as_the_model_needs(package):
    assert len(CapturedState(package.Model()).slots) < 300


@pytest.mark.parametrize("backend", ["eager", Traced()])
def test_a_large_package_is_deployed_and_watched(package, backend):
    model = package.Model()
    fast = tk.inference(model.forward, backend=backend, precision="fp64")
    assert_close(fast(X), 2 * X + 5)
    package.SCALE = 3.0
    assert_close(fast(X), 3 * X + 5)
    package.TABLE["shift"] = 0.0
    assert_close(fast(X), 3 * X + 4)


def test_code_that_is_too_large_to_watch_is_refused_where_it_could_go_stale(package, monkeypatch):
    monkeypatch.setattr(state, "MOST_FUNCTIONS", 500)

    def function(x):
        return x + 1 if x.dim() else package.step0()

    assert_close(tk.inference(function, backend="eager")(X), X + 1)
    with pytest.raises(tk.UsageError, match=r"large_package\.step\d+ reads could not be seen"):
        tk.inference(function, backend=Traced())(X)


@pytest.mark.slow
def test_another_process_gets_the_same_hash(package, tmp_path):
    script = "import large_package as p; from toolkit.model.fingerprint import fingerprint; "
    script += "print(fingerprint(p.Model()))"
    path = os.pathsep.join([str(tmp_path), *sys.path])
    environment = os.environ | {"PYTHONPATH": path, "PYTHONHASHSEED": "7"}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert printed.strip() == fingerprint(package.Model())


def defined(text, **scope):
    exec(text, scope := {"nn": nn, "__name__": "__main__", **scope})
    return scope["model"]


@pytest.mark.parametrize(
    "make",
    [
        lambda n: lambda x: x + n,
        lambda n: lambda x, by=n: x + by,
        lambda n: defined("model = lambda x: x + N", N=n),
        lambda n: defined("model = lambda x: f(x)\ndef f(x): return x + N", N=[n]),
        lambda n: defined(f"class M(nn.ReLU):\n  def _a(self): return {n}\nmodel = M()"),
        lambda n: defined(f"class M:\n  def __getitem__(self, i): return {n}\nmodel = M()"),
        lambda n: {object: n},
        lambda n: {"a", n},
        lambda n: np.full(2, n),
        lambda n: torch.Generator().manual_seed(n),
        lambda n: torch.distributions.Normal(n, 1),
        lambda n: torch.fx.symbolic_trace(lambda x: x + n),
    ],
)
def test_the_hash_follows_what_a_model_holds_or_reads(make):
    assert fingerprint(make(1)) == fingerprint(make(1)) != fingerprint(make(2))


def test_the_hash_ignores_how_many_hooks_the_process_has_registered():
    first, second, plain = (nn.Sequential(nn.ReLU()) for _ in range(3))
    for model in (first, second):
        model[0].register_forward_hook(lambda module, args, y: y + 1)
    assert fingerprint(first) == fingerprint(second) != fingerprint(plain)


def test_the_hash_ignores_a_cached_python_hash_and_no_other_number():
    def hashes(name):
        return {fingerprint(SimpleNamespace(**{name: number})) for number in (1, 2)}

    assert (len(hashes("_original_object_hash")), len(hashes("num_hash"))) == (1, 2)


def test_the_short_hash_never_changes():
    assert short_hash({"b": 1, "a": [2.5, None]}, "x") == "ba5b6efc7839522abc56"


def test_arrays_are_found_once_wherever_they_are():
    layer, table = nn.Linear(2, 2), np.ones(3)
    found = arrays_in(lambda x: (layer(x), layer.bias, table))
    assert sorted(map(id, found)) == sorted(map(id, [layer.weight, layer.bias, table]))


NOTEBOOK = """
class Base(nn.Module):
    def forward(self, x):
        return x @ WEIGHT

class Model(Base):
    bias = BIAS

    @property
    def gain(self):
        return GAIN

    def forward(self, x):
        assert isinstance(self, Base)
        return super(Model, self).forward(x) * self.gain + self.bias + super().forward(x)

model = Model()
"""


def test_a_sweep_and_inference_cast_the_tensors_that_a_notebooks_class_refers_to():
    weight, bias, gain = torch.randn(4, 4), torch.randn(4), torch.randn(4)
    model = defined(NOTEBOOK, WEIGHT=weight, BIAS=bias, GAIN=gain)
    product = X.half() @ weight.half()
    wanted = product * gain.half() + bias.half() + product
    prepared = PreparedModel(FrozenCase.of(tk.Case(model, X)), PRECISIONS["fp16"], CPU)
    assert torch.equal(prepared.module(X.half()), wanted)
    fast = tk.inference(model.forward, backend="eager", precision="fp16")
    assert torch.equal(fast(X.half()), wanted)
    assert model(X).dtype == torch.float32


OFFSET = torch.full((4,), 0.1)


class Shifted(nn.Module):
    def forward(self, x):
        return x + OFFSET


def shifted(x):
    return x + OFFSET


@pytest.mark.parametrize("model", [Shifted(), Shifted().forward, shifted, lambda x: shifted(x)])
def test_a_sweep_and_inference_treat_the_globals_of_imported_code_alike(model):
    prepared = PreparedModel(FrozenCase.of(tk.Case(model, X)), PRECISIONS["bf16"], CPU)
    fast = tk.inference(model, backend="eager", precision="bf16")
    assert torch.equal(fast(X), prepared.module(X.bfloat16()).float())


class AttributeDict(dict):
    def __init__(self, items):
        super().__init__(items)
        self.__dict__ = self


@pytest.mark.parametrize(
    ("kind", "read"),
    [(AttributeDict, lambda h: h.weight), (MappingProxyType, lambda h: h["weight"])],
)
def test_weights_are_cast_inside_mappings_that_deepcopy_cannot_copy(kind, read):
    held = kind({"weight": torch.randn(4, 4)})
    case = tk.Case(lambda x: x @ read(held), X)
    prepared = PreparedModel(FrozenCase.of(case), PRECISIONS["fp64"], CPU)
    assert_close(prepared.module(X.double()).float(), case.model(X))
    assert_close(tk.inference(case.model, backend="eager", precision="fp64")(X), case.model(X))


def test_copies_in_a_sweep_do_not_share_a_generator():
    generator = torch.Generator().manual_seed(1)
    frozen = FrozenCase.of(tk.Case(lambda x: x + torch.rand(4, generator=generator), X))
    first, second = (PreparedModel(frozen, PRECISIONS["fp32"], CPU).module for _ in range(2))
    assert torch.equal(first(X), second(X))


def test_a_deployed_copy_shares_what_cannot_be_copied():
    layer = nn.Linear(4, 4)
    layer.lock = threading.Lock()
    assert_close(tk.inference(layer.forward, backend="eager", precision="fp64")(X), layer(X))
