"""The script that a user would write without opgauge: the baseline of `benchmarks.sweep_speed`.

One process, one export or compile for each trial, and at each of the trial's shapes one comparison
with float64 and `blocked_autorange`. It takes the cases and their shapes from opgauge. Its last
line is the seconds that went on the other shapes of ranges, which a plainer script would skip.
"""

import copy
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.benchmark import Timer

from toolkit.cases.case import Case, input_ranges
from toolkit.cases.frozen import FrozenCase
from toolkit.cases.targets import resolve
from toolkit.model import trees

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
Bind = Callable[[Any], Callable[[], Any]]
"""Takes a call's arguments, and returns the function to time."""


def eager(model: Any, case: Case, dtype: torch.dtype) -> Bind:
    return lambda args: lambda: model(*args)


def inductor(model: Any, case: Case, dtype: torch.dtype) -> Bind:
    torch.compiler.reset()
    return eager(torch.compile(model), case, dtype)


def onnxruntime(model: Any, case: Case, dtype: torch.dtype) -> Bind:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime as ort

    example, axes = case.args, None
    if case.dynamic:
        spans = [span for span in input_ranges(case) if span]
        example = tuple(torch.rand(span.for_tracing()) for span in spans)
        axes = tuple(dict.fromkeys(span.axes, torch.export.Dim.AUTO) for span in spans)
    how: dict[str, Any] = {"dynamo": True, "opset_version": 22, "verbose": False}
    program = torch.onnx.export(model, cast(example, dtype), dynamic_shapes=axes, **how)
    assert program
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(program.model_proto.SerializeToString(), options)

    def bind(args: Any) -> Callable[[], Any]:
        pairs = zip(session.get_inputs(), trees.flatten(args)[0], strict=False)
        feed = {port.name: tensor.numpy() for port, tensor in pairs}
        return lambda: [torch.from_numpy(array) for array in session.run(None, feed)]

    return bind


def cast(args: Any, dtype: torch.dtype) -> Any:
    return trees.map_tensors(lambda tensor: tensor.to(dtype), args)


def model_in(case: Any, dtype: torch.dtype) -> Any:
    return copy.deepcopy(case.model).to(dtype).eval()


def first_output(result: Any) -> torch.Tensor:
    return trees.flatten(result)[0][0]


def measure(call: Callable[[], Any], reference: torch.Tensor) -> str:
    error = (first_output(call()) - reference).norm() / reference.norm()
    seconds = Timer("call()", globals={"call": call}).blocked_autorange().median
    return f"error {error:.1e}, {1e3 * seconds:.3g} ms"


@torch.no_grad()
def main(target: str) -> None:
    torch.set_num_threads(1)
    on_other_shapes = 0.0
    for case in resolve(target):
        exact = model_in(case, torch.float64)
        reference = first_output(exact(*cast(case.args, torch.float64)))
        start = time.perf_counter()
        shapes = (
            [input_set.tensors for input_set in FrozenCase.of(case).input_sets[1:]]
            if case.dynamic
            else []
        )
        others = [(args, first_output(exact(*cast(args, torch.float64)))) for args in shapes]
        on_other_shapes += time.perf_counter() - start
        for precision, dtype in DTYPES.items():
            for backend in (eager, inductor, onnxruntime):
                try:
                    bind = backend(model_in(case, dtype), case, dtype)
                    results = [measure(bind(cast(case.args, dtype)), reference)]
                    start = time.perf_counter()
                    try:
                        results += [measure(bind(cast(a, dtype)), wanted) for a, wanted in others]
                    finally:
                        on_other_shapes += time.perf_counter() - start
                except Exception as failure:
                    results = [f"failed with {type(failure).__name__}"]
                print(case.name, backend.__name__, precision, "; ".join(results), flush=True)
    print(on_other_shapes)


if __name__ == "__main__":
    main(sys.argv[1])
