"""A case in int8 as an expert makes it: with ONNX Runtime's quantisers, and OpenVINO with NNCF."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import toolkit as tk
from toolkit.backends.cpu import exact_weight_bits
from toolkit.backends.saved.openvino import import_openvino
from toolkit.cases.case import input_names

Runner = Callable[[Sequence[Tensor]], Tensor]
"""Takes a call's tensors, and returns its first output."""


def by_hand(
    case: tk.Case, calibration: list[list[Tensor]], folder: Path
) -> Iterator[tuple[str, Runner]]:
    names, plain = input_names(case), folder / "fp32.onnx"
    torch.onnx.export(
        case.model,  # type: ignore[arg-type]
        case.args,
        plain,
        kwargs=case.kwargs,
        input_names=names,
        dynamo=True,
        external_data=False,
        verbose=False,
    )

    def feed(tensors: Sequence[Tensor]) -> dict[str, Any]:
        return {name: tensor.numpy() for name, tensor in zip(names, tensors, strict=True)}

    feeds = [*map(feed, calibration)]
    is_text = not calibration[0][0].is_floating_point()
    for name, run in (*_onnxruntime(plain, feeds, is_text), *_nncf(plain, feeds, is_text)):
        yield name, lambda tensors, run=run: torch.from_numpy(run(feed(tensors))[0])  # type: ignore[misc]


def _onnxruntime(plain: Path, feeds: list[Any], is_text: bool) -> Iterator[tuple[str, Any]]:
    import onnxruntime
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        waiting = iter(feeds)

        def get_next(self) -> Any:
            return next(self.waiting, None)

    def load(path: Path) -> Any:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
        return lambda feed: session.run(None, feed)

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
    yield "ONNX Runtime, quantize_static", load(static)
    if is_text:  # Its documentation advises this for transformers alone.
        quantization.quantize_dynamic(prepared, dynamic, **weights)
        yield "ONNX Runtime, quantize_dynamic", load(dynamic)


def _nncf(plain: Path, feeds: list[Any], is_text: bool) -> Iterator[tuple[str, Any]]:
    core = import_openvino().Core()
    import nncf

    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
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
        request = core.compile_model(model, "CPU", settings).create_infer_request()
        yield f"OpenVINO, {name}", request.infer
