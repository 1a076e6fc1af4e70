"""Running a TensorRT engine on torch's own buffers and stream.

Written against NVIDIA's documentation and unverified on a GPU. TensorRT reports a failure by
returning None or False and logging the cause, so every call is checked.
"""

import json
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from toolkit.backends.contract import Evidence, Unsupported
from toolkit.backends.onnx_export import input_name, output_name

_DTYPES = {
    "FLOAT": torch.float32,
    "HALF": torch.float16,
    "BF16": torch.bfloat16,
    "INT8": torch.int8,
    "UINT8": torch.uint8,
    "INT32": torch.int32,
    "INT64": torch.int64,
    "BOOL": torch.bool,
}


def shared_logger(trt: Any) -> Any:
    """A logger that keeps errors. TensorRT holds on to the first one, so there is only one."""
    if trt.__name__ not in _loggers:

        class Logger(trt.ILogger):
            def __init__(self) -> None:
                trt.ILogger.__init__(self)
                self.errors: list[str] = []

            def log(self, severity: Any, message: str) -> None:
                if int(severity) <= int(trt.ILogger.Severity.ERROR):
                    self.errors.append(message)

            def text(self) -> str:
                return "; ".join(self.errors[-3:]) or "nothing was logged"

        _loggers[trt.__name__] = Logger()
    _loggers[trt.__name__].errors.clear()
    return _loggers[trt.__name__]


_loggers: dict[str, Any] = {}


def checked(result: Any, action: str, logger: Any) -> Any:
    if result is None or result is False:
        raise RuntimeError(f"TensorRT could not {action}: {logger.text()}")
    return result


class Engine:
    def __init__(self, trt: Any, path: Path, device: torch.device) -> None:
        self._trt, self._device = trt, device
        self._logger = logger = shared_logger(trt)
        with torch.cuda.device(device):
            self._runtime = checked(trt.Runtime(logger), "create a runtime", logger)
            loaded = self._runtime.deserialize_cuda_engine(path.read_bytes())
            self._engine = engine = checked(loaded, "load the engine", logger)
            self._context = checked(engine.create_execution_context(), "create a context", logger)
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        if any(engine.get_tensor_location(name) == trt.TensorLocation.HOST for name in names):
            raise Unsupported("An input's values decide a shape: pass it as a Python int instead.")
        self._dtypes = {name: _DTYPES[engine.get_tensor_dtype(name).name] for name in names}
        count = sum(engine.get_tensor_mode(name) == trt.TensorIOMode.OUTPUT for name in names)
        self._outputs = [output_name(index) for index in range(count)]

    def run(self, tensors: list[Tensor]) -> list[Tensor]:
        context, logger = self._context, self._logger
        buffers = {
            name: tensor.to(self._device, self._dtypes[name]).contiguous()
            for index, tensor in enumerate(tensors)
            if (name := input_name(index)) in self._dtypes  # The builder may drop an unused input.
        }
        for name, tensor in buffers.items():
            checked(context.set_input_shape(name, tuple(tensor.shape)), "take a shape", logger)
        for name in self._outputs:
            shape = tuple(context.get_tensor_shape(name))
            if any(size < 0 for size in shape):
                raise Unsupported("An output's shape depends on the data: pad it to a fixed size.")
            buffers[name] = torch.empty(shape, dtype=self._dtypes[name], device=self._device)
        for name, tensor in buffers.items():
            checked(context.set_tensor_address(name, tensor.data_ptr()), "bind a buffer", logger)
        with torch.cuda.device(self._device):
            stream = torch.cuda.current_stream().cuda_stream
            checked(context.execute_async_v3(stream), "run the engine", logger)
        return [buffers[name] for name in self._outputs]

    def describe(self, evidence: Evidence) -> Evidence:
        """Add the layers that the engine inspector lists."""
        inspector = checked(self._engine.create_engine_inspector(), "inspect", self._logger)
        inspector.execution_context = self._context
        report = inspector.get_engine_information(self._trt.LayerInformationFormat.JSON)
        layers = json.loads(checked(report, "list the layers", self._logger))["Layers"]
        names = Counter(layer["Name"] if isinstance(layer, dict) else layer for layer in layers)
        # A strongly typed network computes in the graph's own types, so it is never emulated.
        return replace(evidence, kernels=names)
