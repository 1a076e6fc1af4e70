"""A case as an expert speeds it up without opgauge, with each runtime's own tools."""

import copy
import importlib.util
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch._inductor.config
from torch import Tensor

import toolkit as tk
from toolkit.backends.cpu import exact_weight_bits, has_bf16
from toolkit.backends.saved.openvino import import_openvino
from toolkit.base.errors import summarise
from toolkit.cases.case import input_names, input_tensors
from toolkit.model import trees

Runner = Callable[[Sequence[Tensor]], Tensor]
"""Takes a call's tensors, and returns its first output."""


Feed = dict[str, Any]


class ByHand:
    def __init__(self, case: tk.Case, calibration: list[list[Tensor]], folder: Path) -> None:
        self._case, self._names, self._plain = case, input_names(case), folder / "fp32.onnx"
        torch.onnx.export(
            case.model,  # type: ignore[arg-type]
            case.args,
            self._plain,
            kwargs=case.kwargs,
            input_names=self._names,
            dynamo=True,
            external_data=False,
            verbose=False,
        )
        self._feeds = [*map(self._feed, calibration)]
        self._is_text = not calibration[0][0].is_floating_point()

    def quantised(self) -> Iterator[tuple[str, Runner]]:
        how = self._plain, self._feeds, self._is_text
        for name, run in (*_onnxruntime(*how), *_nncf(*how)):
            yield name, self._runner(run)

    def unquantised(self) -> Iterator[tuple[str, Runner]]:
        yield "ONNX Runtime, fp32", self._runner(_session(self._plain))
        for name, hint in {"fp32": "f32", **({"bf16": "bf16"} if has_bf16() else {})}.items():
            yield f"OpenVINO, {name}", self._runner(_request(self._plain, hint))
        with torch._inductor.config.patch(freezing=True):
            frozen = runner(self._case, torch.compile(copy.deepcopy(self._case.model)))
            frozen(input_tensors(self._case))
        yield "torch.compile, freezing", frozen

    def olive(self) -> Iterator[tuple[str, Runner]]:
        if importlib.util.find_spec("olive"):
            from benchmarks.olive_passes import optimise

            for name, path in optimise(self._plain, self._feeds, self._is_text):
                try:
                    yield name, self._runner(_session(path))
                except Exception as error:
                    print(f"{name}: ONNX Runtime does not load it ({summarise(error)}).")

    def _feed(self, tensors: Sequence[Tensor]) -> Feed:
        return {name: tensor.numpy() for name, tensor in zip(self._names, tensors, strict=True)}

    def _runner(self, run: Callable[[Feed], Any]) -> Runner:
        return lambda tensors: torch.from_numpy(run(self._feed(tensors))[0])


def runner(case: tk.Case, model: Callable[..., Any]) -> Runner:
    spec = trees.flatten((case.args, case.kwargs))[1]

    def run(tensors: Sequence[Tensor]) -> Tensor:
        args, kwargs = trees.unflatten(spec, tensors)
        return trees.flatten(model(*args, **kwargs))[0][0]

    return run


def _session(path: Path) -> Callable[[Feed], Any]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
    return lambda feed: session.run(None, feed)


def _request(model: Any, hint: str) -> Any:
    settings = {"INFERENCE_PRECISION_HINT": hint, "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    return (
        import_openvino().Core().compile_model(model, "CPU", settings).create_infer_request().infer
    )


def _onnxruntime(plain: Path, feeds: list[Any], is_text: bool) -> Iterator[tuple[str, Any]]:
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        waiting = iter(feeds)

        def get_next(self) -> Any:
            return next(self.waiting, None)

    prepared, static, dynamic = (plain.with_stem(n) for n in ("prepared", "static", "dynamic"))
    quantization.quant_pre_process(plain, prepared, skip_symbolic_shape=True)
    weights = {"per_channel": True, "reduce_range": exact_weight_bits() == 7}
    quantization.quantize_static(
        prepared,
        static,
        Reader(),
        activation_type=quantization.QuantType.QUInt8,
        # With every op quantised, a transformer's attention mask stretches a range to 1e38.
        op_types_to_quantize=["MatMul", "Gemm"] if is_text else None,
        **weights,
    )
    yield "ONNX Runtime, quantize_static", _session(static)
    if is_text:  # Its documentation advises this for transformers alone.
        quantization.quantize_dynamic(prepared, dynamic, **weights)
        yield "ONNX Runtime, quantize_dynamic", _session(dynamic)


def _nncf(plain: Path, feeds: list[Any], is_text: bool) -> Iterator[tuple[str, Any]]:
    core = import_openvino().Core()
    import nncf

    # Without VNNI, sums overflow unless the weights have 7 bits. By default only the first do.
    fixes = {"NNCF": nncf.OverflowFix.FIRST_LAYER}
    fixes |= {"NNCF, overflow fix": nncf.OverflowFix.ENABLE} if exact_weight_bits() == 7 else {}
    for name, fix in fixes.items():
        model = nncf.quantize(
            core.read_model(plain),
            nncf.Dataset(feeds),
            subset_size=len(feeds),
            model_type=nncf.ModelType.TRANSFORMER if is_text else None,
            advanced_parameters=nncf.AdvancedQuantizationParameters(overflow_fix=fix),
        )
        yield f"OpenVINO, {name}", _request(model, "f32")
        if has_bf16():
            yield f"OpenVINO, {name}, bf16 between", _request(model, "bf16")
