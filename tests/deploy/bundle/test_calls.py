"""A loaded bundle takes and returns what the model did."""

import dataclasses
import json
from collections import namedtuple

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import toolkit as tk
from tests.deploy.bundle.saving import both_runtimes, mlp, saved
from toolkit.deploy.bundle.verification import verify
from toolkit.diagnose.mixing import mixed_precision

Pair = namedtuple("Pair", "low high")


@dataclasses.dataclass
class Result:
    logits: torch.Tensor
    ids: torch.Tensor
    extras: dict


@dataclasses.dataclass
class Extra:
    scale: torch.Tensor
    unused: torch.Tensor


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.fc = nn.Embedding(9, 8), nn.Linear(8, 8)

    def forward(self, pair, ids, extra, *, doubled, dtype=None):
        y = (self.fc(pair[0]) + pair[1]["b"] + self.table(ids)) * extra.scale
        extras = {0: Pair(y.min(), y.amax(-1)), "none": None, "same": [y, y, y > 0]}
        return Result((y * 2 if doubled else y).to(dtype), ids, extras)


def nested_inputs(batch):
    pair = [torch.randn(batch, 8), {"b": torch.randn(batch, 8)}]
    return pair, torch.randint(9, (batch,)), Extra(torch.tensor(0.5), torch.randn(2))


CONSTANTS = {"doubled": True, "dtype": torch.float32}


@pytest.fixture(scope="module")
def nested(tmp_path_factory):
    model, made = Nested().eval(), {}
    rows = tk.ShapeRange((1, 8), (4, 8), (40, 8))
    dynamic = {"pair[0]": rows, "pair[1].b": rows, "ids": tk.ShapeRange((1,), (4,), (40,))}
    case = tk.Case(model, nested_inputs(4), CONSTANTS, dynamic=dynamic)

    def on(runtime):
        if runtime not in made:
            made[runtime] = saved(case, tmp_path_factory.mktemp("nested"), runtime)
        return model, made[runtime]

    return on


@both_runtimes
@pytest.mark.parametrize("batch", [1, 6, 40])
def test_nested_arguments_give_the_nested_result(nested, runtime, batch):
    model, fast = nested(runtime)
    pair, ids, extra = nested_inputs(batch)
    first = fast(pair, ids, extra, **CONSTANTS)
    fast(*nested_inputs(batch))  # It must leave the first result alone.
    expected = vars(model(pair, ids, extra, **CONSTANTS))
    assert_close(first, expected)
    assert first["extras"][0].high.shape == (batch,)
    assert_close(fast(extra=vars(extra), ids=ids, pair=tuple(pair)), expected)


@both_runtimes
def test_arrays_give_arrays(nested, runtime):
    model, fast = nested(runtime)
    (a, b), ids, extra = inputs = nested_inputs(3)
    strided = np.asfortranarray(a.numpy())
    extras = {"scale": np.float32(0.5), "unused": extra.unused.numpy()}
    result = fast([strided, {"b": b["b"].numpy()}], ids.numpy(), extras)
    assert type(result["logits"]) is np.ndarray
    assert_close(torch.from_numpy(result["logits"]), model(*inputs, **CONSTANTS).logits)


def test_the_graph_has_the_models_names_and_no_path(nested):
    folder = nested("onnxruntime")[1].path
    graph = onnx.load(folder / "model.onnx").graph
    inputs = ["pair[0]", "pair[1].b", "ids", "extra.scale", "extra.unused"]
    assert [port.name for port in graph.input] == inputs
    assert [port.name for port in graph.output][:3] == ["logits", "output.ids", "extras[0].low"]
    assert not any(__file__.encode() in file.read_bytes() for file in folder.iterdir())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda f, p, i, e: f(*nested_inputs(41)), r"pair\[0\] has shape 41x8.* 1x8 to 40x8"),
        (lambda f, p, i, e: f(p, i[:, None], e), "ids has shape 4x1"),
        (lambda f, p, i, e: f(p, i[:3], e), "in range, but do not fit each other"),
        (lambda f, p, i, e: f(p, i.int(), e), r"ids is torch.int32.*\.to\(torch.int64\)"),
        (lambda f, p, i, e: f(p, np.zeros(4), e), r"ids is float64.*astype\('int64'\)"),
        (lambda f, p, i, e: f(p, i.tolist(), e), "ids is a list: pass a NumPy array"),
        (lambda f, p, i, e: f(p, extra=e), "ids is missing: pass pair, ids, extra"),
        (lambda f, p, i, e: f(p, i, e, True), "too many arguments"),
        (lambda f, p, i, e: f(p, i, e, ids=i), "repeats one"),
        (lambda f, p, i, e: f(p, i, e, mask=i), "saved without mask"),
        (lambda f, p, i, e: f(p, i, e, doubled=False), "doubled was True"),
        (lambda f, p, i, e: f(p, i, e, dtype=torch.half), "dtype was torch.float32"),
        (lambda f, p, i, e: f(p[:1], i, e), "pair must be a tuple or a list of 2"),
        (lambda f, p, i, e: f(p, i, {"scale": e.scale}), "just these: scale, unused"),
    ],
)
def test_a_wrong_call_says_what_to_pass(nested, call, message):
    with pytest.raises(tk.UsageError, match=message):
        call(nested("onnxruntime")[1], *nested_inputs(4))


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(32, 32)

    def forward(self, x):
        y = self.fc(x)
        return -y if x.shape[0] == 1 else y + 9 if x.shape[1] > 6 else y


@both_runtimes
@pytest.mark.parametrize("precision", ["fp32", pytest.param("int8", marks=pytest.mark.slow)])
def test_it_takes_each_shape_of_the_data_and_none_that_was_not_traced(tmp_path, runtime, precision):
    model = Branching().eval()
    data = [torch.randn(batch, length, 32) for batch, length in [(4, 3), (1, 4), (2, 8)]]
    case = tk.Case(model, torch.randn(4, 5, 32), data=data, calibration=data)
    fast = saved(case, tmp_path, runtime, precision)
    assert len(fast.manifest["artifacts"]) == 3
    for x in [*data, torch.randn(3, 6, 32).clamp(-2, 2)]:
        assert_close(fast(x), model(x), rtol=0, atol=1e-5 if precision == "fp32" else 0.1)
    for shape in [(1, 5, 32), (3, 7, 32)]:
        with pytest.raises(tk.UsageError, match="pass a shape that the data had"):
            fast(torch.randn(shape))
    assert (tmp_path / "weights.bin").stat().st_size < 2 * model.fc.weight.nbytes
    assert not verify(tmp_path, timing_budget=0).problems


def test_a_batch_of_one_runs_at_any_length_where_the_graph_is_right_there(tmp_path):
    model = mlp()
    data = [torch.randn(batch, length, 32) for batch, length in [(4, 3), (1, 9)]]
    x = torch.randn(1, 6, 32)
    assert_close(saved(tk.Case(model, data[0], data=data), tmp_path)(x), model(x))


@pytest.mark.parametrize(
    ("precision", "dtype", "tolerance"),
    [
        ("fp16", torch.float32, 5e-3),
        ("amp-fp16", torch.float32, 5e-3),
        ("int8-dynamic", torch.float32, 5e-2),
        ("fp32", torch.bfloat16, 2e-2),
    ],
)
def test_inputs_and_results_keep_the_users_dtype(tmp_path, precision, dtype, tolerance):
    model, x = mlp().to(dtype), torch.randn(4, 32).to(dtype)
    fast = saved(tk.Case(model, x), tmp_path, precision=precision)
    assert_close(fast(x), model(x), rtol=0, atol=tolerance)
    assert fast(x.float().numpy()).dtype == np.float32


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_a_repaired_model_keeps_its_wide_layers(tmp_path, precision):
    x = torch.randn(16, 32)
    mixed = mixed_precision(tk.Case(mlp(), x), precision, keep_fp32=["2"])
    fast = saved(tk.Case(mixed, x), tmp_path, precision=precision)
    assert json.loads((tmp_path / "manifest.json").read_text())["kept_layers"] == ["2"]
    weights = onnx.load(tmp_path / "model.onnx").graph.initializer
    assert [w.data_type for w in weights if len(w.dims) == 2].count(onnx.TensorProto.FLOAT) == 1
    assert_close(fast(x), mlp()(x), rtol=0, atol=0.02)


def test_results_that_onnx_stores_in_another_form_are_torchs(tmp_path):
    def odd(z, x):
        return z * z, x.argmax(keepdim=True), torch.linalg.vector_norm(x, keepdim=True)

    z, x = torch.randn(3, 4, dtype=torch.complex64), torch.randn(3, 4)
    fast = saved(tk.Case(odd, (z, x)), tmp_path)
    assert_close(fast(z, x), odd(z, x))
    assert_close(fast(z.numpy(), x.numpy())[0], (z * z).numpy())


@both_runtimes
@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8", "int8-dynamic"])
def test_an_onnx_file_with_external_weights_keeps_its_names(tmp_path, runtime, precision):
    text = """<ir_version: 9, opset_import: ["": 18]>
    net (float[16, 32] left, float[16, 32] output_0) => (float[16, 32] total, float[16, 32] gap) {
        product = MatMul(left, weight)  total = Add(product, output_0)  gap = Sub(left, output_0)
    }"""
    model, weight = onnx.parser.parse_model(text), torch.randn(32, 32) / 6
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight.numpy(), "weight"))
    onnx.save(model, tmp_path / "net.onnx", save_as_external_data=True, location="net.bin")
    a, b = torch.randn(2, 16, 32)
    case = tk.Case(tk.load_case(tmp_path / "net.onnx").model, (), {"output_0": b, "left": a})
    fast = saved(case, tmp_path / "bundle", runtime, precision)
    expected = {"total": a @ weight + b, "gap": a - b}
    tolerance = 1e-5 if precision == "fp32" else 0.15
    for result in (fast(a, b), fast(left=a, output_0=b)):
        assert_close(result, expected, rtol=0, atol=tolerance)
    found = verify(fast.path, timing_budget=0)
    assert not found.problems
    assert bool(found.layers) == precision.startswith("int8")


def test_weights_that_the_exporter_puts_in_another_file_come_along(tmp_path, monkeypatch):
    """It does that for a model over 2 GB."""
    save = torch.onnx.ONNXProgram.save
    monkeypatch.setattr(
        torch.onnx.ONNXProgram, "save", lambda self, path: save(self, path, external_data=True)
    )
    monkeypatch.setenv("OPGAUGE_HOME", str(tmp_path / "home"))
    model, x = mlp(64), torch.randn(16, 64)
    saved(tk.Case(model, x), tmp_path / "first", precision="int8")
    (tmp_path / "home").rename(tmp_path / "gone")
    fast = tk.load_bundle(moved := (tmp_path / "first").rename(tmp_path / "moved"))
    assert fast.manifest["weights"] == ["model.onnx.data"]
    assert_close(fast(x), model(x), rtol=0, atol=0.02)
    found = verify(moved, timing_budget=0)
    assert found.layers
    assert not found.problems
