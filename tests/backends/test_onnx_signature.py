"""An ONNX graph's results come back with eager's dtypes, shapes and structure."""

import errno

import pytest
import torch
from torch import nn

import toolkit as tk
from toolkit.backends import Program, Unsupported
from toolkit.backends.exported import export
from toolkit.backends.onnx.signature import Signature
from toolkit.backends.onnxruntime import OnnxRuntime
from toolkit.base.errors import is_disk_full
from toolkit.base.precisions import FP32

X = torch.linspace(-1, 2, 24).view(4, 6)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def program_of(function, *args):
    return Program(Function(function), args, {}, FP32, torch.device("cpu"))


def many_kinds(x, z, last):
    twice = x + 1
    return {
        "repeated": (twice, twice),
        "complex": (torch.fft.rfft(x.double()), z * z, z.abs(), z, z.sum()),
        "scalars": (x.sum(), x.argmax(), (x > 0).any()),
        "kept axes": (x.argmax(keepdim=True), torch.linalg.vector_norm(x, keepdim=True)),
        "integers": ((x > 0).sum(0), x.int().cumsum(0), x.abs().to(torch.uint8)),
        "statistics": torch.native_layer_norm(x.half(), [6], None, None, 1e-5),
        "as given": (x, None, 3, torch.arange(3), last),
    }


# A bfloat16 tensor makes ONNX Runtime take torch's buffers instead of NumPy's.
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_kind_of_result_is_eagers_and_the_callers_to_change(dtype):
    args = X.clone(), torch.complex(X, X.flip(0)).conj(), X.to(dtype, copy=True)
    run = OnnxRuntime().compile(program_of(many_kinds, *args)).run
    first = run(*args)
    assert first["repeated"][0] is first["repeated"][1]
    first["as given"][3].zero_()
    torch.testing.assert_close(run(*args), many_kinds(*args), atol=2e-3, rtol=2e-3)


def test_a_sweep_of_complex_tensors_is_ok_across_a_range(trial):
    z, rows = torch.randn(4, 8, dtype=torch.complex64), tk.ShapeRange((1, 8), (4, 8), (9, 8))
    row = trial(tk.Case(lambda z: torch.fft.fft(z), z, dynamic={"z": rows}), "onnxruntime").row
    assert row["status"] == "ok", row["message"]


@pytest.mark.parametrize(("function", "wanted"), [(torch.fft.fft, "pairs"), (torch.t, "6, 4")])
def test_a_result_of_another_shape_is_refused(function, wanted):
    run = Signature(export(program_of(function, X))).wrap(lambda tensors: tensors)
    with pytest.raises(Unsupported, match=f"output 0 .*{wanted}"):
        run([X])


def test_a_model_that_returns_no_tensor_is_refused():
    with pytest.raises(Unsupported, match="no tensor"):
        OnnxRuntime().compile(program_of(lambda x: None, X))


@pytest.mark.parametrize("exporter", [torch.export, torch.onnx])
def test_a_full_disk_is_not_blamed_on_the_model(exporter, monkeypatch):
    def fail(*args, **kwargs):
        raise torch.onnx.OnnxExporterError("It failed.") from OSError(errno.ENOSPC, "")

    monkeypatch.setattr(exporter, "export", fail)
    with pytest.raises(torch.onnx.OnnxExporterError) as caught:
        OnnxRuntime().compile(program_of(torch.sinh, X))
    assert is_disk_full(caught.value)


def test_a_full_disk_shows_behind_a_write_that_the_runtime_does_not_explain(monkeypatch):
    def fail(*args):
        raise RuntimeError("Failed to write")

    def write_to_full_disk(*args):
        raise OSError(errno.ENOSPC, "")

    compiled = OnnxRuntime().compile(program_of(torch.cosh, X))
    monkeypatch.setattr(OnnxRuntime, "_session", fail)
    with pytest.raises(RuntimeError, match="Failed to write"):
        compiled.inspect(lambda: None)
    monkeypatch.setattr("pathlib.Path.write_bytes", write_to_full_disk)
    with pytest.raises(OSError) as caught:
        compiled.inspect(lambda: None)
    assert is_disk_full(caught.value)
