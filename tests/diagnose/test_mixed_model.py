"""What can be done with a repaired model."""

import copy
import io
from dataclasses import dataclass

import onnx
import pytest
import torch
from torch import nn

import toolkit as tk
from tests.diagnose.models import Cancels, Overflowing, error
from toolkit.backends.contract import Backend, Compiled
from toolkit.diagnose import mixed_precision

KEPT = ["blocks.1.up", "blocks.1.norm"]


@pytest.fixture
def model():
    return Overflowing().eval()


@pytest.fixture
def x():
    return torch.randn(8, 16)


def mixed(model, x, precision="fp16"):
    return mixed_precision(tk.Case(model, x), precision, keep_fp32=KEPT)


def test_it_is_the_users_class_with_16_bit_weights_outside_the_kept_modules(model, x):
    fixed = mixed(model, x)
    assert type(fixed) is Overflowing
    assert list(fixed.state_dict()) == list(model.state_dict())
    wide = {n.rpartition(".")[0] for n, w in fixed.state_dict().items() if w.dtype != torch.float16}
    assert wide == set(KEPT)
    assert (fixed(x=x).dtype, fixed(x.half()).dtype) == (torch.float32, torch.float16)


def test_it_survives_saving_and_copying(model, x):
    fixed, file = mixed(model, x), io.BytesIO()
    torch.save(fixed, file)
    file.seek(0)
    twin = copy.deepcopy(fixed)
    for other in (torch.load(file, weights_only=False), twin):
        assert torch.equal(other(x), fixed(x))
    twin.head.bias.data += 1
    assert not torch.equal(twin(x), fixed(x))


def test_a_sweep_judges_it_against_the_original_weights_in_float64(model, x, trial):
    fixed = mixed(model, x)
    row = trial(tk.Case(fixed, x), precision="fp16").row
    assert (row["status"], row["emulated"]) == ("ok", False)
    assert row["error"] == pytest.approx(error(model, fixed(x), x), rel=1e-6)
    plain = trial(tk.Case(fixed, x), precision="fp32").row
    assert plain["error"] == pytest.approx(error(model, model(x), x), rel=1e-6)
    assert "float16" not in plain["kernels"]


def test_the_floor_takes_kept_modules_for_float32_so_a_small_fault_shows(x, trial):
    @dataclass(frozen=True)
    class OffByAPercent(Backend):
        name = "off"

        def compile(self, program):
            return Compiled(lambda *args: program.module(*args) * 1.01)

    net = nn.Sequential(nn.Linear(16, 16), Cancels(), nn.Linear(16, 16))
    case = tk.Case(mixed_precision(tk.Case(net, x), keep_fp32=["1"]), x)
    assert trial(tk.Case(net, x), precision="fp16").row["floor"] > 1e-2
    assert trial(case, precision="fp16").row["status"] == "ok"
    assert trial(case, OffByAPercent(), "fp16").row["status"] == "inaccurate"


def test_weights_changed_after_the_repair_are_the_ones_judged(model, x, trial):
    fixed = mixed(model, x)
    fixed.head.weight.data *= 3
    model.head.weight.data = fixed.head.weight.data.float()
    row = trial(tk.Case(fixed, x), precision="fp16").row
    assert row["error"] == pytest.approx(error(model, fixed(x), x), rel=1e-6)


@pytest.mark.parametrize("precision", ["fp16", "amp-fp16", "o2-fp16"])
def test_inference_takes_it_with_its_own_precision_or_none(model, x, precision, trial):
    fixed = mixed(model, x, precision)
    direct = fixed(x)
    for given in (None, precision):
        assert torch.equal(tk.inference(fixed, backend="eager", precision=given)(x), direct)
    assert torch.equal(tk.inference(fixed, backend="eager", precision="fp32")(x), model(x))
    assert trial(tk.Case(fixed, x), precision=precision).row["status"] == "ok"
    assert torch.equal(tk.inference.undo(fixed)(x), direct)


@pytest.mark.usefixtures("in_process")
def test_it_can_be_explained_and_repaired_again(model, x):
    case = tk.Case(mixed(model, x), x)
    causes = tk.explain(case, progress=False).set_index("module")["cause"]
    assert causes[KEPT].tolist() == [0, 0]
    assert 0 < causes.max() < 1e-2
    assert tk.repair(case, progress=False).keep_fp32 == KEPT


def test_an_unknown_module_is_named(model, x):
    with pytest.raises(tk.UsageError, match=r"did you mean 'blocks\.1\.up'"):
        mixed_precision(tk.Case(model, x), keep_fp32=["blocks.1.upp"])


def product_types(path):
    """Return the operand dtypes of each matrix product and norm, in order."""
    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    types = {v.name: v.type.tensor_type.elem_type for v in (*graph.value_info, *graph.input)}
    types |= {weight.name: weight.data_type for weight in graph.initializer}
    nodes = [node for node in graph.node if node.op_type in ("Gemm", "MatMul")]
    return [{types[name] for name in node.input} for node in nodes]


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp16", "amp-fp16", "o2-fp16"])
def test_the_casts_are_in_the_onnx_graph(model, x, precision, trial):
    row = trial(tk.Case(mixed(model, x, precision), x), "onnxruntime", precision).row
    half, full = {onnx.TensorProto.FLOAT16}, {onnx.TensorProto.FLOAT}
    assert row["status"] == "ok"
    assert product_types(row["artifact"]) == [half, full, half, half]


@pytest.mark.slow
def test_torch_exports_it_by_itself(model, x, tmp_path):
    torch.onnx.export(mixed(model, x), (x,), tmp_path / "m.onnx", dynamo=True, verbose=False)
    assert product_types(tmp_path / "m.onnx")[1] == {onnx.TensorProto.FLOAT}


@pytest.mark.slow
def test_tensorrt_builds_it_with_the_kept_parts_in_float32(model, x, trial):
    trt = pytest.importorskip("tensorrt_rtx")
    case = tk.Case(mixed(model, x), x)
    assert trial(case, "tensorrt", "fp16").row["status"] in ("built", "ok")
    # A strongly typed network computes in the types that the parser gives its layers.
    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    assert parser.parse_from_file(str(trial(case, "onnxruntime", "fp16").row["artifact"]))
    layers = [network.get_layer(index) for index in range(network.num_layers)]
    for kind, count in ((trt.LayerType.MATRIX_MULTIPLY, 4), (trt.LayerType.NORMALIZATION, 3)):
        types = [layer.get_output(0).dtype for layer in layers if layer.type == kind]
        assert types == [trt.float16, trt.float32, trt.float16, trt.float16][:count]


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp16", "amp-fp16"])
def test_inductor_compiles_it_as_one_graph(model, x, precision):
    fast = tk.inference(mixed(model, x, precision), backend="inductor:fullgraph=true")
    assert error(model, fast(x), x) < 1e-2


@dataclass
class Pair:
    first: torch.Tensor
    others: dict


class Splits(nn.Linear):
    def forward(self, x):
        return Pair(super().forward(x), {"rest": [x]})


class Joins(nn.Linear):
    def forward(self, pair):
        return super().forward(pair.first + pair.others["rest"][0])


def test_dynamo_follows_the_casts_of_nested_values(x):
    fixed = mixed_precision(
        tk.Case(nn.Sequential(Splits(16, 16), Joins(16, 4)), x), keep_fp32=["1"]
    )
    assert torch.equal(torch.compile(fixed, backend="eager", fullgraph=True)(x), fixed(x))


@pytest.mark.slow
def test_inference_runs_it_on_onnx_runtime_at_several_sizes(model, x):
    fast = tk.inference(mixed(model, x), backend="onnxruntime", precision="fp16")
    for batch in (x, x[:5], x[:3]):
        assert error(model, fast(batch), batch) < 1e-2
