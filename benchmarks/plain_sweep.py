"""The script that a user would write without opgauge: the baseline of `benchmarks.sweep_speed`.

One process, one export or compile for each trial, one comparison with float64, `blocked_autorange`.
It takes the cases from opgauge, and runs each at its given shape only.
"""

import copy
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.benchmark import Timer

from toolkit import trees
from toolkit.cases.targets import resolve

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def eager(model: Any, args: Any) -> Callable[[], Any]:
    return lambda: model(*args)


def inductor(model: Any, args: Any) -> Callable[[], Any]:
    torch.compiler.reset()
    compiled = torch.compile(model)
    return lambda: compiled(*args)


def onnxruntime(model: Any, args: Any) -> Callable[[], Any]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime as ort

    program = torch.onnx.export(model, args, dynamo=True, opset_version=22, verbose=False)
    assert program
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(program.model_proto.SerializeToString(), options)
    pairs = zip(session.get_inputs(), trees.flatten(args)[0], strict=False)
    feed = {port.name: tensor.numpy() for port, tensor in pairs}
    return lambda: [torch.from_numpy(array) for array in session.run(None, feed)]


def cast(case: Any, dtype: torch.dtype) -> tuple[Any, Any]:
    args = trees.map_tensors(lambda tensor: tensor.to(dtype), case.args)
    return copy.deepcopy(case.model).to(dtype).eval(), args


@torch.no_grad()
def main(target: str) -> None:
    torch.set_num_threads(1)
    for case in resolve(target):
        reference = trees.flatten(eager(*cast(case, torch.float64))())[0][0]
        for precision, dtype in DTYPES.items():
            for backend in (eager, inductor, onnxruntime):
                try:
                    call = backend(*cast(case, dtype))
                    error = (trees.flatten(call())[0][0] - reference).norm() / reference.norm()
                    seconds = Timer("call()", globals={"call": call}).blocked_autorange().median
                    result = f"error {error:.1e}, {1e3 * seconds:.3g} ms"
                except Exception as failure:
                    result = f"failed with {type(failure).__name__}"
                print(case.name, backend.__name__, precision, result, flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
