"""Axes that change become dynamic, and a graph is reused only where it is right."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import toolkit as tk
from toolkit import inference
from toolkit.backends import Compiled, Program, Unsupported
from toolkit.backends.eager import Eager
from toolkit.backends.exported import export
from toolkit.backends.registry import find_backend
from toolkit.base.precisions import FP32
from toolkit.deploy.sizes import Sizes
from toolkit.model.copying import Function

SLOW = pytest.mark.slow


def counts(function, backend, shapes, **options):
    """The compile count after each call, which is compared with plain PyTorch."""
    fast, found = inference(function, backend=backend, **options), []
    for shape in shapes:
        x = torch.randn(shape)
        assert_close(fast(x), function(x))
        found.append(inference.compiles(fast))
    return found


@pytest.mark.parametrize(
    ("backend", "with_size_1"), [("eager", 2), ("onnxruntime", 2), ("inductor", 3)]
)
def test_an_axis_is_dynamic_after_one_recompile(backend, with_size_1):
    shapes = [(n, 4) for n in (4096, 4096, 4097, 2, 300_000, 4096, 1)]
    assert counts(nn.Linear(4, 4).forward, backend, shapes) == [1, 1, 2, 2, 2, 2, with_size_1]


def test_only_the_axes_that_changed_are_dynamic_and_they_stay_so(frozen):
    layer = nn.Linear(4, 4)
    fast = inference(layer.forward, backend=frozen)
    for shape in [(2, 5, 4), (3, 5, 4), (3, 6, 4), (7, 9, 4)]:
        fast(torch.ones(shape))
    nn.init.normal_(layer.weight)
    fast(torch.ones(2, 5, 4))
    axes = [[span.axes for span in program.ranges] for program in frozen.programs]
    assert axes == [[], [[0]], [[0, 1]], [[0, 1]]]


def branches(x):
    if x.shape[0] == 1:
        return x - 7
    return x * 2 if x.shape[0] > 10 else x + 1


@pytest.mark.parametrize(
    "backend",
    ["frozen", *(pytest.param(b, marks=SLOW) for b in ("inductor", "onnxruntime"))],
    indirect=True,
)
def test_a_model_that_branches_on_sizes_gets_a_graph_for_each_branch(backend):
    shapes = [(n, 3) for n in (4, 5, 11, 1, 10, 500, 2, 1)]
    assert counts(branches, backend, shapes) == [1, 2, 3, 4, 4, 4, 4, 4]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.adaptive_avg_pool2d(x, (2, 4)),
        pytest.param(lambda x: F.pad(x, (0, -(-x.shape[2] // 3) * 3 - x.shape[2])), marks=SLOW),
    ],
    ids=["adaptive pooling", "rounding up"],
)
def test_what_onnx_gets_wrong_for_a_range_is_compiled_for_each_shape(function):
    shapes = [(2, 4, n) for n in (12, 8, 14)]
    counts(function, "onnxruntime", shapes[:2])  # The next run finds these in the disk cache.
    assert counts(function, "onnxruntime", shapes) == [1, 2, 3]


def test_a_declared_range_takes_one_compile_and_refuses_other_shapes(frozen):
    span = tk.ShapeRange(min=(1, 4), opt=(8, 4), max=(64, 4))
    shapes = [(n, 4) for n in (1, 64, 7)]
    assert counts(lambda x: x.softmax(-1), frozen, shapes, dynamic={"x": span}) == [1, 1, 1]
    assert frozen.programs[0].ranges == (span,)
    fast = inference(lambda x: x + 1, backend="eager", dynamic={"x": span})
    fast(torch.ones(2, 4))
    with pytest.raises(tk.UsageError, match="x has shape 65x4, outside its range of 1x4 to 64x4"):
        fast(torch.ones(65, 4))


def test_a_declared_range_does_not_hide_branches(frozen):
    span = tk.ShapeRange(min=(1, 3), opt=(4, 3), max=(64, 3))
    found = counts(branches, frozen, [(n, 3) for n in (20, 64, 1, 3, 9)], dynamic={"x": span})
    assert found == [1, 1, 2, 3, 3]


def test_a_backend_that_refuses_ranges_gets_each_shape():
    class Static(Eager):
        def compile(self, program):
            if program.ranges:
                raise Unsupported("No ranges.")
            return Compiled(program.module)

    assert counts(torch.tanh, Static(), [(2,), (3,), (4,), (3,)]) == [1, 2, 3, 3]


def test_an_empty_input_is_served_by_a_backend_that_can():
    assert counts(torch.tanh, "eager", [(2, 3), (4, 3), (0, 3)]) == [1, 2, 3]


def test_tensorrt_builds_an_engine_for_the_range_that_it_would_get():
    sizes = Sizes([(4096, 4)], (None,))
    sizes.note([(4097, 4)])
    ranges = sizes.candidates([(4097, 4)], bounded=True, first=False)[0]
    assert ranges == (tk.ShapeRange((1, 4), (4097, 4), (4 * 4097, 4)),)
    pytest.importorskip("tensorrt_rtx")
    cpu = torch.device("cpu")
    program = Program(nn.Linear(4, 4), (torch.ones(4097, 4),), {}, FP32, cpu, ranges)
    assert find_backend("tensorrt").compile(program).inspect(lambda: None).artifact.stat().st_size


def covered(function, traced, asked):
    """Which of `asked` a graph covers that was traced at the sizes `traced`, all dynamic."""
    ranges = tuple(tk.ShapeRange((1,), (n,), (999,)) for n in traced)
    inputs = tuple(torch.ones(n) for n in traced)
    exported = export(Program(Function(function, []), inputs, {}, FP32, inputs[0].device, ranges))
    return [sizes for sizes in asked if exported.covers([(n,) for n in sizes])]


@pytest.mark.parametrize(
    ("function", "sizes"),
    [
        (lambda x: x.reshape(x.shape[0], 1) * x.shape[0], [1, 2, 6, 7, 8, 12]),
        (lambda x: x + 1 if len(x) > 0 else x, [8]),  # `len` fixes the size.
        (lambda x: x + 1 if x.shape[0] % 2 else x - 1, [2, 6, 8, 12]),
        (lambda x: x + 1 if 6 < x.shape[0] < 12 else x - 1, [7, 8]),
        (lambda x: x + 1 if x.shape[0] == 1 else x - 1, [2, 6, 7, 8, 12]),
        (lambda x: x * torch.tensor(1.0 if x.shape[0] == 1 else 2.0), [2, 6, 7, 8, 12]),
        (lambda x: (x + 1, x.shape[0] == 1 and "one") if x.shape[0] == 1 else x, [2, 6, 7, 8, 12]),
        (lambda x: x.squeeze(), [2, 6, 7, 8, 12]),
        (lambda x: x * -(-x.shape[0] // 3), [6, 12]),
    ],
)
def test_covers_holds_exactly_where_tracing_assumed_no_more(function, sizes):
    asked = [(n,) for n in (1, 2, 6, 7, 8, 12)]
    assert covered(function, (8,), asked) == [(n,) for n in sizes]


def test_covers_relates_the_sizes_of_several_inputs():
    asked = [(3, 3), (9, 9), (3, 6), (6, 3), (3, 1)]
    assert covered(lambda a, b: a + b, (4, 4), asked) == [(3, 3), (9, 9)]
    assert covered(lambda a, b: torch.cat([a, a]) + b, (4, 8), asked) == [(3, 6)]
    assert covered(lambda a, b: a if a.shape[0] > b.shape[0] else b, (8, 4), asked) == [(6, 3)]

    def equal_then_branches(a, b):
        shift = 1 if b.shape[0] % 2 or b.shape[0] > 100 else 0
        return a + b + shift

    assert covered(equal_then_branches, (5, 5), [(3, 3), (4, 4)]) == [(3, 3)]
