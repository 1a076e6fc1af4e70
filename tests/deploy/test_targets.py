"""What can be decorated, and what becomes of it."""

import copy
import functools
import gc
import inspect
import itertools
import pickle
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import toolkit as tk
from toolkit import inference

SLOW = pytest.mark.slow
EVERY_KIND = pytest.mark.parametrize(
    "backend",
    ["eager", "frozen", *(pytest.param(b, marks=SLOW) for b in ("inductor", "onnxruntime"))],
    indirect=True,
)
X = torch.linspace(-2, 2, 12).reshape(3, 4)
GLOBAL_LAYER = nn.Linear(4, 4)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        return self.head(self.fc(x))

    def head(self, x):
        return self.fc(x).tanh()


class Declared(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    @inference(backend="eager", precision="fp64")
    def forward(self, x):
        return self.fc(x)


class Child(Declared):
    @inference(backend="eager")
    def forward(self, x):
        return super().forward(x) + 1


def through_a_global(x):
    return GLOBAL_LAYER(x)


@inference(backend="eager")
def doubled(x):
    """Twice x."""
    return 2 * x


@EVERY_KIND
def test_a_module_is_changed_in_place_and_compiles_on_its_first_call(backend):
    net = Net()
    wanted, keys = net(X), list(net.state_dict())
    assert inference(net, backend=backend) is net
    assert inference.compiles(net) == 0
    for _ in range(2):
        assert_close(net(X), wanted)
    assert (inference.compiles(net), list(net.state_dict()), type(net)) == (1, keys, Net)


@pytest.mark.parametrize(
    ("backend", "kind"),
    [
        *itertools.product(
            ["eager", "frozen"], ["lambda", "method", "partial", "global", "object", "default"]
        ),
        pytest.param("inductor", "global", marks=SLOW),
        pytest.param("onnxruntime", "lambda", marks=SLOW),
    ],
    indirect=["backend"],
)
def test_a_function_is_cast_and_watched_through_whatever_holds_its_weights(backend, kind):
    class Pipeline:
        def __call__(self, x):
            return self.parts["fc"](x)

    layer = GLOBAL_LAYER if kind == "global" else nn.Linear(4, 4)
    pipeline = Pipeline()
    pipeline.parts = {"fc": layer}
    function = {
        "lambda": lambda x: layer(x),
        "method": layer.forward,
        "partial": functools.partial(nn.functional.linear, weight=layer.weight, bias=layer.bias),
        "global": through_a_global,
        "object": pipeline,
        "default": lambda x, fc=layer: fc(x),
    }[kind]
    fast = inference(function, backend=backend, precision="fp64")
    for _ in range(2):
        assert_close(fast(X), layer(X))
        nn.init.normal_(layer.weight)
    assert layer.weight.dtype == torch.float32


@EVERY_KIND
def test_a_method_can_be_assigned_back_and_undone(backend):
    net = Net()
    wanted = net(X)
    net.head = inference(net.head, backend=backend)
    assert_close(net(X), wanted)
    assert inference.compiles(net.head) == inference.compiles(net) == 1
    assert inference.undo(net.head) == net.head
    assert "head" not in vars(net)
    assert net(X).requires_grad


def test_a_tensors_own_method_is_watched(frozen):
    weight = torch.randn(2, 3)
    fast = inference(weight.matmul, backend=frozen, precision="fp64")
    for _ in range(2):
        assert_close(fast(X), weight @ X)
        weight.add_(1)


def test_a_wrapper_looks_like_its_function():
    assert (doubled.__name__, doubled.__doc__) == ("doubled", "Twice x.")
    assert list(inspect.signature(doubled).parameters) == ["x"]
    assert pickle.loads(pickle.dumps(doubled)) is doubled


def test_the_bare_decorator_takes_the_best_backend_here(monkeypatch):
    class Bare(nn.Module):
        @inference
        def forward(self, x):
            return x + torch.compiler.is_exporting()

    monkeypatch.setenv("CXX", "no-such-compiler")  # That rules Inductor out.
    assert_close(Bare()(X), X + 1)


def test_a_method_decorated_in_its_class_has_one_state_per_instance():
    first, second = Declared(), Declared()
    for net in (first, second, first, copy.copy(second), second):
        assert_close(net(X), net.fc(X))
    assert_close(Declared.forward(first, X), first.fc(X))
    assert inference.compiles(first) == inference.compiles(second) == 1
    inference.undo(first)
    assert first(X).requires_grad
    assert not second(X).requires_grad


def test_a_decorated_override_can_call_its_decorated_base():
    child = Child()
    for _ in range(2):
        assert_close(child(X), child.fc(X) + 1)
    assert inference.compiles(child) == 1


def test_static_and_class_methods():
    class Tools:
        factor = 3

        @inference(backend="eager")
        @staticmethod
        def twice(x):
            return 2 * x

        @classmethod
        @inference(backend="eager")
        def scaled(cls, x):
            return cls.factor * x

    assert_close(Tools().twice(X) + Tools.twice(X), 4 * X)
    assert_close(Tools.scaled(X), 3 * X)


@EVERY_KIND
def test_the_outermost_decoration_compiles_the_nested_ones(backend):
    inner = inference(nn.Linear(4, 4), backend="tensorrt")
    declared = Declared()
    outer = inference(nn.Sequential(inner, declared), backend=backend)
    wanted = declared.fc(nn.functional.linear(X, inner.weight, inner.bias))
    for _ in range(2):
        assert_close(outer(X), wanted)
    assert (inference.compiles(outer), inference.compiles(inner)) == (1, 0)


def test_decorating_twice_keeps_equal_options_and_replaces_others(frozen):
    net = inference(Net(), backend=frozen)
    net(X)
    inference(net, backend=frozen)(X)
    inference(net, backend=frozen, precision="fp64")(X)
    assert [program.precision.name for program in frozen.programs] == ["fp32", "fp64"]
    assert inference.undo(net) is net
    assert "forward" not in vars(net)


def test_decorating_a_wrapper_never_stacks(frozen):
    fast = inference(torch.tanh, backend="inductor:mode=max-autotune")
    assert inference(fast, backend="inductor", mode="max-autotune") is fast
    other = inference(fast, backend=frozen)
    assert_close(other(X), X.tanh())
    assert (len(frozen.programs), inference.compiles(fast)) == (1, 0)
    assert inference.undo(other) is torch.tanh


def test_undo_puts_back_a_forward_that_was_assigned_to_the_instance():
    net = Net()
    net.forward = own = lambda x: x + 1
    assert inference.undo(inference(net, backend="eager")).forward is own


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
@pytest.mark.parametrize("kind", ["module", "method", "class"])
def test_a_copy_stays_decorated_and_uses_its_own_weights(duplicate, kind):
    net = Declared() if kind == "class" else Net()
    if kind == "module":
        inference(net, backend="eager", precision="fp64")
    elif kind == "method":
        net.head = inference(net.head, backend="eager", precision="fp64")
    before = net(X)
    twin = duplicate(net)
    nn.init.normal_(twin.fc.weight)
    result = twin(X)
    assert inference.compiles(twin) == 1
    assert not result.requires_grad
    assert_close(result, inference.undo(twin)(X))
    assert_close(net(X), before)


def test_a_method_wrapper_can_be_pickled_by_itself():
    net = Net()
    net.head = inference(net.head, backend="eager")
    assert_close(pickle.loads(pickle.dumps(net.head))(X), net.fc(X).tanh())


def test_a_dropped_module_is_freed():
    nets = [Declared(), inference(Net(), backend="eager")]
    assert all(net(X).shape == X.shape for net in nets)
    weights = [weakref.ref(net.fc.weight) for net in nets]
    del nets
    gc.collect()
    assert [weight() for weight in weights] == [None, None]


@EVERY_KIND
def test_the_modules_own_hooks_run_once_a_call_and_cost_no_compile(backend):
    net, seen = Net(), []
    wanted = net(X + 1) * 2
    net.register_forward_pre_hook(lambda module, args: (seen.append("before"), args[0] + 1)[1])
    inference(net, backend=backend)
    net.register_forward_hook(lambda module, args, y: (seen.append("after"), y * 2)[1])
    for _ in range(2):
        assert_close(net(X), wanted)
    assert (seen, inference.compiles(net)) == (["before", "after"] * 2, 1)


def test_tracers_see_the_plain_module():
    net = Net()
    wanted = net(-X)
    inference(net, backend="onnxruntime")
    assert_close(torch.export.export(net, (X,)).module()(-X), wanted)
    assert_close(torch.compile(net, backend="eager", fullgraph=True)(-X), wanted)
    assert inference.compiles(net) == 0


def test_a_sweep_of_a_decorated_model_runs_plain_pytorch(tmp_path):
    def function(x):
        return x.tanh()

    net = inference(nn.Sequential(Net(), Declared()), backend="onnxruntime", precision="fp16")
    cases = [tk.Case(net, X), tk.Case(inference(function, backend="tensorrt"), X)]
    df = tk.sweep(
        cases, backends=["eager"], precisions=["fp32"], store=tmp_path / "db", timing_budget=0.01
    )
    assert df["status"].tolist() == ["ok", "ok"]
    assert df["error"].max() < 1e-6
