"""Real engines are built without a GPU. Running one needs a GPU, or the stand-in below."""

import contextlib
import ctypes
import json
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import toolkit as tk
from toolkit.backends import Evidence, Unsupported
from toolkit.backends.registry import find_backend
from toolkit.backends.tensorrt_engine import Engine, shared_logger
from toolkit.cases.targets import resolve

trt = pytest.importorskip("tensorrt_rtx")
QUICK = [case.name for case in resolve("quick")]


@pytest.mark.parametrize(
    ("target", "precision"),
    [
        *((name, "fp32") for name in QUICK),
        ("conv3d/small", "bf16"),
        ("conv_norm_pool", "amp-fp16"),
        ("conv3d:shape=1x6x8x8x8:groups=6:stride=2:max_shape=4x6x15x15x8", "fp16"),
    ],
)
def test_an_engine_is_built_and_has_no_numbers(trial, target, precision):
    row = trial(target, "tensorrt", precision).row
    assert row["status"] == "built", row["message"]
    assert row["artifact"].stat().st_size > 1000
    assert not {"error", "latency_ms", "speedup"} & row.keys()


def test_a_saved_engine_is_reloaded_only_for_the_same_options(trial, tmp_path):
    def build(options=""):
        return trial("conv3d/small", f"tensorrt:engine_dir={tmp_path}{options}").row

    rows = [build(), build(), build(":reload=false"), build(":workspace=64MiB")]
    assert [row["cache_hit"] for row in rows] == [False, True, False, False]
    assert rows[1]["compile_s"] == rows[0]["compile_s"]
    assert len(list(tmp_path.glob("*/model.engine"))) == 2


def test_what_it_cannot_build_is_unsupported(trial):
    assert "float64" in trial("conv3d/small", "tensorrt", "fp64").row["message"]
    row = trial(tk.Case(torch.linalg.det, torch.rand(3, 3)), "tensorrt").row
    assert row["status"] == "unsupported"
    assert "Det" in row["message"]


def test_a_hopper_gpu_is_told_which_package_runs_there():
    with (
        mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)),
        mock.patch("toolkit.backends.tensorrt._package", return_value="tensorrt_rtx"),
    ):
        probe = find_backend("tensorrt").probe(torch.device("cuda:0"))
    assert "9.0: pip install tensorrt" in probe.builds_only


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_real_failure_to_load_reports_tensorrts_own_words(trial):
    path = trial("conv3d/small", "tensorrt").row["artifact"]
    with (
        mock.patch("torch.cuda.device"),
        pytest.raises(RuntimeError, match=r"load the engine.*Cuda"),
    ):
        Engine(trt, path, torch.device("cpu"))


@pytest.fixture
def stand_in(tmp_path):
    """An engine that copies its input, held to the method names of the real classes."""
    context, engine = mock.Mock(spec=trt.IExecutionContext), mock.Mock(spec=trt.ICudaEngine)
    shapes, addresses = {}, {}
    context.set_input_shape.side_effect = lambda name, shape: shapes.update({name: shape}) or True
    context.get_tensor_shape.side_effect = lambda name: shapes["input_1"]
    context.set_tensor_address.side_effect = lambda name, at: addresses.update({name: at}) or True
    context.execute_async_v3.side_effect = lambda stream: bool(
        ctypes.memmove(addresses["output_0"], addresses["input_1"], 24)
    )
    engine.num_io_tensors = 2
    engine.get_tensor_name.side_effect = ["output_0", "input_1"].__getitem__
    engine.get_tensor_dtype.return_value = trt.DataType.FLOAT
    engine.get_tensor_location.return_value = trt.TensorLocation.DEVICE
    engine.get_tensor_mode.side_effect = lambda name: getattr(trt.TensorIOMode, name[:-2].upper())
    engine.create_execution_context.return_value = context
    inspector = engine.create_engine_inspector.return_value = mock.Mock(spec=trt.EngineInspector)
    inspector.get_engine_information.return_value = json.dumps({"Layers": [{"Name": "copy"}]})
    runtime = mock.Mock(spec=trt.Runtime)
    runtime.deserialize_cuda_engine.return_value = engine
    (tmp_path / "plan").write_bytes(b"plan")
    with (
        mock.patch.object(trt, "Runtime", return_value=runtime),
        mock.patch("torch.cuda.device", lambda device: contextlib.nullcontext()),
        mock.patch("torch.cuda.current_stream", return_value=SimpleNamespace(cuda_stream=7)),
    ):
        yield Engine(trt, tmp_path / "plan", torch.device("cpu")), context


def test_it_binds_dense_buffers_by_name_on_torchs_stream(stand_in):
    engine, context = stand_in
    x = torch.arange(6.0).view(2, 3).T
    (y,) = engine.run([torch.zeros(1), x])
    assert torch.equal(y, x)
    context.execute_async_v3.assert_called_once_with(7)
    assert engine.describe(Evidence()).kernels == {"copy": 1}


@pytest.mark.parametrize("call", ["set_input_shape", "set_tensor_address", "execute_async_v3"])
def test_a_call_that_returns_false_raises_with_the_logged_cause(stand_in, call):
    engine, context = stand_in
    logger = shared_logger(trt)
    getattr(context, call).side_effect = lambda *_: bool(logger.log(trt.ILogger.ERROR, "no room"))
    with pytest.raises(RuntimeError, match="no room"):
        engine.run([torch.zeros(1), torch.zeros(2, 3)])


def test_an_output_of_unknown_size_is_refused(stand_in):
    engine, context = stand_in
    context.get_tensor_shape.side_effect = lambda name: (-1, 3)
    with pytest.raises(Unsupported, match="depends on the data"):
        engine.run([torch.zeros(1), torch.zeros(2, 3)])


@pytest.mark.gpu
@pytest.mark.parametrize("target", [*QUICK, "conv3d/dynamic"])
def test_engines_run_accurately_on_a_gpu(trial, target):
    probe = find_backend("tensorrt").probe(torch.device("cuda:0"))
    if probe.problem or probe.builds_only:
        pytest.skip(probe.problem or probe.builds_only)
    assert trial(target, "tensorrt", device="cuda:0").row["status"] == "ok"
