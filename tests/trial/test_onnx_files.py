"""An `.onnx` file as a target."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from onnx import TensorProto, helper, numpy_helper

import toolkit as tk
from toolkit.backends.onnxruntime import OnnxRuntime
from toolkit.backends.registry import find_backend
from toolkit.judge.onnx.evaluator import Float64Graph
from toolkit.model.onnx_graph import OnnxGraph
from toolkit.model.trees import map_tensors

node, FLOAT, INT64 = helper.make_node, TensorProto.FLOAT, TensorProto.INT64
RNG = np.random.default_rng(0)
TABLE, WEIGHT = (RNG.normal(size=shape).astype("f4") for shape in ((50, 32), (32, 8)))


def write(path, nodes, inputs, outputs, weights=None, opset=17, **saving):
    def ports(given):
        return [helper.make_tensor_value_info(name, *kind) for name, kind in given.items()]

    stored = [numpy_helper.from_array(np.asarray(v), k) for k, v in (weights or {}).items()]
    graph = helper.make_graph(nodes, "graph", ports(inputs), ports(outputs), stored)
    opsets = [helper.make_opsetid(n.domain, 1) for n in nodes if n.domain]
    opsets.append(helper.make_opsetid("", opset))
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=8), path, **saving)
    return path


def classifier(path, **options):
    """Its second input and its output have the names that backends give to other ports."""
    nodes = [
        node("Gather", ["table", "ids"], ["output_0"]),
        node("Erf", ["output_0"], ["curved"]),
        node("Mul", ["curved", "input_0"], ["scaled"]),
        node("ReduceMean", ["scaled"], ["pooled"], axes=[1], keepdims=0),
        node("MatMul", ["pooled", "weight"], ["logits"]),
    ]
    inputs = {"ids": (INT64, ["batch_size", "seq"]), "input_0": (FLOAT, ["batch_size", "seq", 1])}
    weights = {"table": TABLE, "weight": WEIGHT}
    return write(path, nodes, inputs, {"logits": (FLOAT, ["batch_size", 8])}, weights, **options)


def by_formula(ids, input_0):
    table, weight = (torch.from_numpy(array).double() for array in (TABLE, WEIGHT))
    return (table[ids].erf() * input_0).mean(1) @ weight


@pytest.fixture
def file(tmp_path):
    return classifier(tmp_path / "model.onnx", opset=11)


def need(backend):
    if problem := find_backend(backend).probe(torch.device("cpu")).problem:
        pytest.skip(problem)


def test_the_reference_is_float64(file):
    case = tk.load_case(f"{file}:batch=3")
    (result,) = Float64Graph(case.model).run(case.kwargs)
    torch.testing.assert_close(result, by_formula(**case.kwargs), rtol=1e-13, atol=1e-13)


def test_symbolic_dimensions_have_defaults_and_indices_fit_their_table(file):
    targets = file, f"{file}:batch=8:sequence=64", f"{file}:seq=5"
    ids = [tk.load_case(target).kwargs["ids"] for target in targets]
    assert [tuple(tensor.shape) for tensor in ids] == [(1, 128), (8, 64), (1, 5)]
    assert (ids[1].min(), ids[1].max()) == (0, 49)


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino"])
@pytest.mark.parametrize(
    ("precision", "least", "most"),
    [("fp32", 1e-9, 1e-6), ("fp16", 1e-5, 1e-2), ("int8", 1e-3, 0.1), ("int8-dynamic", 1e-3, 0.1)],
)
def test_each_version_has_the_error_of_its_precision(trial, file, backend, precision, least, most):
    need(backend)
    row = trial(f"{file}:batch=16:sequence=8", backend, precision).row
    assert (row["status"], row["baseline"]) == ("ok", "onnxruntime fp32"), row["message"]
    assert least < row["error"] < most
    assert not row["weak_check"]
    assert "torch" not in row["exporter"]


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_tensorrt_builds_an_engine(trial, file, precision):
    need("tensorrt")
    row = trial(f"{file}:batch=4:sequence=8", "tensorrt", precision).row
    assert row["status"] in ("built", "ok"), row["message"]


@dataclass(frozen=True)
class Scaling(OnnxRuntime):
    factor: float = 1.0

    def compile(self, program):
        compiled = super().compile(program)

        def scaled(tensor):
            return tensor * self.factor if tensor.is_floating_point() else tensor

        return replace(compiled, run=lambda **inputs: map_tensors(scaled, compiled.run(**inputs)))


@pytest.mark.parametrize(
    ("precision", "factor"), [("fp32", 1.0001), ("fp16", 1.02), ("int8", 1.001)]
)
def test_a_planted_fault_is_caught(trial, file, precision, factor):
    row = trial(f"{file}:batch=16:sequence=8", Scaling(factor=factor), precision).row
    assert row["status"] == "inaccurate"


@dataclass(frozen=True)
class WrongScale(OnnxRuntime):
    """It quantises the activations with a scale that is 1% too large."""

    folder: str = ""

    def compile(self, program):
        model = program.module.read()
        (quantiser,) = (n for n in model.graph.node if n.op_type == "QuantizeLinear")
        (scale,) = (t for t in model.graph.initializer if t.name == quantiser.input[1])
        scale.CopyFrom(
            numpy_helper.from_array(numpy_helper.to_array(scale) * np.float32(1.01), scale.name)
        )
        onnx.save(model, path := Path(self.folder) / f"{program.module.digest}.onnx")
        return super().compile(replace(program, module=OnnxGraph(path)))


def test_a_scale_that_is_slightly_off_is_found_in_its_tensor(trial, file, tmp_path):
    row = trial(f"{file}:batch=16:sequence=8", WrongScale(folder=str(tmp_path)), "int8").row
    assert row["status"] == "inaccurate"
    assert "In pooled_QuantizeLinear_Output, values lie up to" in row["message"]


def test_data_of_several_shapes_is_scored_against_onnx_runtime(trial, file):
    data = []
    for shape in ((16, 8), (16, 12), (5, 3)):
        batch = {"input_0": torch.randn(*shape, 1), "ids": torch.randint(50, shape)}
        data.append(batch | {"labels": by_formula(**batch).argmax(1)})
    case = replace(tk.load_case(f"{file}:batch=16:sequence=8"), data=data)
    exact, quantised = (trial(case, "onnxruntime", name).row for name in ("fp32", "int8"))
    assert (exact["metric"], exact["score"], exact["examples"]) == ("accuracy", 1, 37)
    assert quantised["score_drop"] == pytest.approx(1 - quantised["score"])
    assert "of data" in quantised["calibration"]


def test_a_sweep_takes_only_the_defaults_that_suit_a_file(file, tmp_path):
    options = {"store": tmp_path / "rows.db", "progress": False}
    rows = tk.sweep(f"{file}:sequence=8", timing_budget=0.01, device="cpu", **options)
    assert set(rows["status"]) == {"ok"}
    assert set(rows["precision"]) == {"fp32", "fp16"}
    control = rows[(rows["backend"] == "onnxruntime") & (rows["precision"] == "fp32")]
    assert tk.best(control.assign(speedup=1.3))["backend"].tolist() == ["onnxruntime"]
    with pytest.raises(tk.UsageError, match="explain works on torch modules"):
        tk.explain(file, **options)


def test_what_needs_a_module_says_so(trial, file):
    assert "needs a torch module" in trial(file, "inductor").row["message"]
    assert "cannot be converted to bf16" in trial(file, "onnxruntime", "bf16").row["message"]
    assert "leave out partial" in trial(file, "onnxruntime:partial=true").row["message"]
    case = tk.load_case(file)
    with pytest.raises(tk.UsageError, match="no torch module"):
        case.model(**case.kwargs)
    with pytest.raises(tk.UsageError, match="needs a torch module"):
        tk.inference(case.model, backend="inductor")(**case.kwargs)


def test_external_data_is_read_through_links_and_is_part_of_the_key(trial, tmp_path):
    saving = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
    file, weights = classifier(tmp_path / "model.onnx", **saving), tmp_path / "weights.bin"
    weights.symlink_to(weights.rename(tmp_path / "blob"))
    assert trial(file, "onnxruntime").row["status"] == "ok"
    before, content = tk.load_case(file), weights.read_bytes()
    weights.write_bytes(content[::-1])
    assert tk.load_case(file)._origin.params != before._origin.params
    assert "changed after it was loaded" in trial(before, "onnxruntime").row["message"]
    weights.write_bytes(content[:100])
    with pytest.raises(tk.UsageError, match=r"weights\.bin is cut short"):
        tk.load_case(file)
    weights.unlink()
    with pytest.raises(tk.UsageError, match=r"weights\.bin, which is missing"):
        tk.load_case(file)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[: len(content) // 2], "cut short"),
        (lambda content: b"", "cut short"),
        (lambda content: b"<!DOCTYPE html>", "no ONNX model"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_damaged_file_is_explained(file, damage, message):
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(tk.UsageError, match=message):
        tk.load_case(file)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("height=8", "no symbolic height"),
        ("bach=2", "did you mean 'batch'"),
        ("batch=0", "least 1"),
    ],
)
def test_a_wrong_option_is_refused(file, option, message):
    with pytest.raises(tk.UsageError, match=message):
        tk.load_case(f"{file}:{option}")


@pytest.mark.parametrize(
    ("declared", "drawn"),
    [([None, "c", "a", "b"], (1, 3, 224, 32)), (["unk_1", "unk_2", "unk_3", 3], (1, 224, 32, 3))],
)
def test_the_axes_of_an_image_are_told_by_their_places(tmp_path, declared, drawn):
    file = one_op(tmp_path, [node("Relu", ["x"], ["y"])], declared)
    assert tk.load_case(f"{file}:width=32").kwargs["x"].shape == drawn


def test_a_graph_in_float16_is_refused(tmp_path):
    half = TensorProto.FLOAT16, [4]
    file = write(tmp_path / "half.onnx", [node("Relu", ["x"], ["y"])], {"x": half}, {"y": half})
    with pytest.raises(tk.UsageError, match="computes in float16"):
        tk.load_case(file)


def one_op(folder, nodes, shape=(2, 4, 7, 9), weights=None, opset=17):
    ports = {"x": (FLOAT, shape)}, {"y": (FLOAT, None)}
    return write(folder / "op.onnx", nodes, *ports, weights, opset)


@pytest.mark.parametrize(
    ("op", "message"),
    [
        (node("FastGelu", ["x"], ["y"], domain="com.microsoft"), "lacks com.microsoft.FastGelu"),
        (node("RandomNormalLike", ["x"], ["y"]), "random, through RandomNormalLike"),
        (node("MatMul", ["x", "x"], ["y"]), "fails at MatMul on shapes"),
    ],
)
def test_an_op_without_a_reference_is_named(trial, tmp_path, op, message):
    row = trial(one_op(tmp_path, [op]), "onnxruntime").row
    assert (row["status"], row["stage"]) == ("unsupported", "reference")
    assert message in row["message"]


def branch(op):
    result = helper.make_tensor_value_info(op, FLOAT, None)
    return helper.make_graph([node(op, ["early"], [op])], op, [], [result])


POOL = {"kernel_shape": [3, 2], "strides": [2, 3], "pads": [1, 0, 1, 1], "ceil_mode": 1}
GRAPHS = {
    "same": (17, node("Conv", ["x", "w"], ["y"], auto_pad="SAME_LOWER", strides=[2, 1], group=2)),
    "padded": (17, node("Conv", ["x", "w"], ["y"], pads=[0, 1, 2, 3], dilations=[2, 1], group=2)),
    "transposed": (
        17,
        node(
            "ConvTranspose",
            ["x", "w"],
            ["y"],
            strides=[2, 3],
            pads=[1, 0, 0, 2],
            output_padding=[1, 1],
        ),
    ),
    "max pool": (17, node("MaxPool", ["x"], ["y"], **POOL)),
    "mean pool": (19, node("AveragePool", ["x"], ["y"], **POOL)),
    "mean pool with pads": (19, node("AveragePool", ["x"], ["y"], count_include_pad=1, **POOL)),
    "a softmax that flattens": (11, node("Softmax", ["x"], ["y"], axis=1)),
    "an old batch norm": (9, node("BatchNormalization", ["x", *"cccc"], ["y"], momentum=0.9)),
    "an old upsample": (9, node("Upsample", ["x", "scales"], ["y"], mode="linear")),
    "an old resize": (10, node("Resize", ["x", "scales"], ["y"], mode="nearest")),
    "a local response norm": (9, node("LRN", ["x"], ["y"], size=3, alpha=0.5)),
    "an op that is a function": (21, node("GroupNormalization", ["x", *"cc"], ["y"], num_groups=2)),
    "a branch": (
        17,
        node("Sin", ["x"], ["early"]),
        node("If", ["yes"], ["y"], then_branch=branch("Exp"), else_branch=branch("Neg")),
    ),
    "a size from floats": (
        17,
        node("Mul", ["ten", "share"], ["seven"]),
        node("Cast", ["seven"], ["end"], to=INT64),
        node("Slice", ["x", "zero", "end", "last"], ["y"]),
    ),
}
WEIGHTS = {
    "w": RNG.normal(size=(4, 2, 2, 3)).astype("f4"),
    "c": RNG.uniform(1, 2, size=4).astype("f4"),
    "scales": np.float32([1, 1, 3, 2]),
    "yes": np.array(True),
    "ten": np.float32([10]),
    "share": np.float32([0.7]),
    "zero": np.int64([0]),
    "last": np.int64([3]),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_onnx_runtime_agrees_with_the_reference(trial, tmp_path, name):
    opset, *nodes = GRAPHS[name]
    row = trial(one_op(tmp_path, nodes, weights=WEIGHTS, opset=opset), "onnxruntime").row
    assert (row["status"], row["weak_check"]) == ("ok", False), row["message"]
    assert row["floor"] < 1e-5


def test_a_convolution_is_torchs_in_float64(tmp_path):
    file = one_op(tmp_path, GRAPHS["padded"][1:], weights=WEIGHTS)
    x, weight = torch.randn(2, 4, 7, 9), torch.from_numpy(WEIGHTS["w"]).double()
    expected = F.conv2d(F.pad(x.double(), (1, 3, 0, 2)), weight, dilation=(2, 1), groups=2)
    assert torch.equal(Float64Graph(OnnxGraph(file)).run({"x": x})[0], expected)


@pytest.mark.slow
def test_onnxs_own_squeezenet_in_opset_9(trial):
    file = Path(onnx.__file__).parent / "backend/test/data/light/light_squeezenet.onnx"
    if not file.exists():
        pytest.skip("This build of onnx has no test data.")
    row = trial(file, "onnxruntime").row
    assert (row["status"], row["opset"]) == ("ok", 9), row["message"]


@pytest.mark.slow
def test_minilm_as_xenova_exported_it(trial):
    from huggingface_hub import hf_hub_download

    target = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx") + ":batch=2:sequence=16"
    exact, quantised = (trial(target, "onnxruntime", name).row for name in ("fp32", "int8-dynamic"))
    assert (exact["status"], quantised["status"]) == ("ok", "ok")
    assert exact["error"] < 1e-5 and exact["floor"] < 1e-5 < quantised["error"]
