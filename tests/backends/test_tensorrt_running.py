"""Running engines, against the strict stand-in. tests/gpu/test_runtimes.py runs real ones."""

import gc
import inspect
import re

import pytest
import torch
from torch import nn

import toolkit as tk
from tests.backends.fake_cuda import FakeCuda
from toolkit.backends import Probe, Program, tensorrt
from toolkit.backends.tensorrt import TensorRT
from toolkit.backends.tensorrt.engine import Engine
from toolkit.base.precisions import FP32

real = pytest.importorskip("tensorrt_rtx")
onnx = pytest.importorskip("onnx")
fake = pytest.importorskip("tests.backends.fake_tensorrt")

CPU = torch.device("cpu")
BUILDS = {
    "10": ("tensorrt", "10.0.1"),
    "11": ("tensorrt", "11.0.0"),
    "rtx": ("tensorrt_rtx", "1.7"),
}
every_build = pytest.mark.parametrize("world", BUILDS, indirect=True)
NORM = "instance_norm:shape=2x3x8"
_PLANS = {}  # Engines are cached from one test to the next.


@pytest.fixture
def world(request, monkeypatch):
    world = fake.World(FakeCuda().install(monkeypatch), *BUILDS[getattr(request, "param", "11")])
    world.plans = _PLANS
    monkeypatch.setattr(tensorrt, "find_library", lambda device: (world.module, Probe()))
    yield world
    assert not world.violations


class Mixed(nn.Module):
    """Eleven inputs and outputs, so that `input_10` sorts before `input_2`."""

    def forward(self, unused, x, keep, ids, narrow, scalar, *more):
        y = torch.where(keep, x, scalar)
        return (
            y,
            y,
            x,
            keep & (x > 0),
            ids + 2**40,
            narrow * 2,
            *[t - n for n, t in enumerate(more)],
        )


def mixed_inputs(rows):
    x = torch.randn(rows, 4)
    more = [torch.randn(n + 1) for n in range(5)]
    ids, narrow = torch.randint(9, (rows,)), torch.randn(3).bfloat16()
    return [torch.randn(2), x, x < 0.5, ids, narrow, torch.tensor(0.5), *more]


@pytest.fixture
def mixed(world):
    rows, ids = tk.ShapeRange((1, 4), (3, 4), (9, 4)), tk.ShapeRange((1,), (3,), (9,))
    program = Program(
        Mixed(), (*mixed_inputs(3),), {}, FP32, CPU, (None, rows, rows, ids, *[None] * 7)
    )
    return lambda: TensorRT().compile(program).run


def assert_same(actual, inputs):
    torch.testing.assert_close(actual, Mixed()(*inputs), rtol=0, atol=0)


def engine_of(world, text):
    world.plans[text.encode()] = (
        onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 22]> {text}'),
        {},
    )
    return Engine(world.module, text.encode(), CPU)


@pytest.mark.parametrize("kind", fake.CLASSES)
def test_the_stand_in_has_nothing_that_the_real_bindings_lack(kind):
    theirs = getattr(real, kind.__name__)
    for name in (name for name in vars(kind) if name[0] != "_"):
        mine, member = getattr(kind, name), getattr(theirs, name)
        assert inspect.isfunction(mine) != isinstance(member, property), name
        if inspect.isfunction(mine):
            overloads = re.findall(rf"{name}\((self: .*)\) ->", member.__doc__)
            parameters = [re.findall(r"(?:^|, )(\w+): ", overload) for overload in overloads]
            assert list(inspect.signature(mine).parameters) in parameters, name


@every_build
def test_a_trial_gets_its_numbers_and_the_type_that_each_layer_ran_in(trial, world):
    row = trial(tk.Case(torch.tanh, torch.linspace(-2, 2, 24)), "tensorrt", "fp16").row
    assert (row["status"], row["kernels"]) == ("ok", "Tanh[float16]"), row["message"]
    assert 0 < row["error"] < 1e-3


@pytest.mark.parametrize("drops_unused", [False, True])
def test_inputs_and_outputs_of_every_kind_find_their_places(world, mixed, drops_unused):
    world.drops_unused = drops_unused
    run = mixed()
    calls = [mixed_inputs(rows) for rows in (3, 9, 1, 3, 3)]
    results = [run(*inputs) for inputs in calls]
    for result, inputs in zip(results, calls, strict=True):
        assert_same(result, inputs)


@pytest.mark.parametrize(
    "x",
    [torch.randn(4, 3).T, torch.randn(13)[1:].view(3, 4), torch.randn(4).expand(3, 4)],
    ids=["transposed", "misaligned", "expanded"],
)
def test_a_buffer_is_dense_and_aligned_whatever_the_tensor_was(mixed, x):
    inputs = mixed_inputs(3)
    inputs[1] = x
    assert_same(mixed()(*inputs), inputs)


def test_shapes_that_do_not_fit_each_other_fail_and_spoil_no_later_call(mixed):
    run, good, bad = mixed(), mixed_inputs(3), mixed_inputs(3)
    bad[1] = torch.randn(5, 4)
    run(*good)
    with pytest.raises(RuntimeError, match=r"work out the outputs' shapes.*Shape mismatch"):
        run(*bad)
    assert_same(run(*good), good)


def test_an_output_whose_shape_depends_on_the_data(world):
    engine = engine_of(
        world, "g (float[5] input_0) => (int64[1, n] output_0) {output_0 = NonZero(input_0)}"
    )
    calls = [torch.tensor(values) for values in ([0, 1.0, 0, 2, 3], [0.0] * 5, [1.0] * 5)]
    results = [engine.run([x])[0] for x in calls]
    torch.testing.assert_close(results, [x.nonzero().T for x in calls])


def test_an_empty_output_and_one_that_tensorrt_writes_on_the_host(world):
    world.host_tensors = {"output_1"}
    engine = engine_of(
        world,
        """g (float[0, 3] input_0) => (float[0, 3] output_0, int64[2] output_1) {
            output_0 = Neg(input_0)
            output_1 = Shape(input_0)
        }""",
    )
    empty, shape = engine.run([torch.zeros(0, 3)])
    assert (empty.shape, shape.tolist()) == ((0, 3), [0, 3])


@every_build
def test_the_parts_are_destroyed_in_order_even_from_a_reference_cycle(world):
    engine = engine_of(
        world, "g (float[2] input_0) => (float[2] output_0) {output_0 = Neg(input_0)}"
    )
    engine.cycle = engine
    assert engine.run([torch.ones(2)])[0].tolist() == [-1, -1]
    assert len(world.contexts) == 1
    del engine
    gc.collect()
    assert not world.contexts


@pytest.mark.parametrize("world", ["rtx"], indirect=True)
def test_rtx_builds_each_shapes_own_kernels_before_it_is_timed(trial, world):
    assert trial(NORM, "tensorrt").row["status"] == "ok"
    (config,) = world.configs
    assert config.dynamic_shapes_kernel_specialization_strategy.name == "EAGER"


@pytest.mark.parametrize(("precision", "flag"), [("fp32", False), ("tf32", True)])
def test_tf32_is_on_only_when_asked_for(trial, world, precision, flag):
    trial(NORM, "tensorrt:reload=false", precision)
    assert world.tf32 is flag


@pytest.mark.parametrize("world", ["rtx"], indirect=True)
@pytest.mark.parametrize(
    "call",
    [
        "Builder",
        "build_serialized_network",
        "deserialize_cuda_engine",
        "create_runtime_config",
        "create_execution_context",
        "set_input_shape",
        "set_tensor_address",
        "execute_async_v3",
    ],
)
def test_a_call_that_fails_is_an_error_with_the_logged_cause(trial, world, call):
    world.failing[call] = "no room"
    row = trial(NORM, "tensorrt:reload=false").row
    assert (row["status"], "no room" in row["message"]) == ("error", True)
    assert "latency_ms" not in row


def test_an_inspector_that_fails_costs_only_the_list_of_layers(trial, world):
    world.failing["create_engine_inspector"] = "no room"
    row = trial(NORM, "tensorrt").row
    assert (row["status"], row["kernels"], "no room" in row["message"]) == ("ok", "", True)


@pytest.mark.parametrize("world", ["rtx"], indirect=True)
@pytest.mark.parametrize(
    ("reason", "remedy"),
    [("UNSUPPORTED_CC", "pip install tensorrt."), ("OLD_CUDA_DRIVER", "-cu12.")],
)
def test_a_gpu_that_refuses_the_engine_gives_built_and_the_remedy(trial, world, reason, remedy):
    world.failing["deserialize_cuda_engine"] = "Error Code 1"
    world.diagnostics = int(getattr(real.EngineInvalidityDiagnostics, reason))
    row = trial(NORM, "tensorrt").row
    assert (row["status"], row["artifact"].exists()) == ("built", True)
    assert row["message"].endswith(remedy)


@pytest.mark.parametrize(
    ("call", "logged", "remedy"),
    [
        ("Builder", "CUDA initialization failure with error: 35. Please check", "tensorrt-cu12"),
        (
            "build_serialized_network",
            "Target GPU SM 70 is not supported by",
            "a release that lists",
        ),
        ("build_serialized_network", "Could not find any implementation for", "raise workspace"),
    ],
)
def test_a_builder_that_refuses_gives_the_remedy(trial, world, call, logged, remedy):
    world.failing[call] = logged
    row = trial(NORM, "tensorrt:reload=false").row
    assert (row["status"], remedy in row["message"]) == ("unsupported", True), row["message"]


def test_a_saved_engine_that_does_not_load_is_built_again(trial, world, tmp_path):
    path = trial(NORM, f"tensorrt:engine_dir={tmp_path}").row["artifact"]
    path.write_bytes(bytes(path.stat().st_size))
    row = trial(NORM, f"tensorrt:engine_dir={tmp_path}").row
    assert (row["status"], row["cache_hit"]) == ("ok", False)
