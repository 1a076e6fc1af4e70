"""The programs that `benchmarks.real_models` measures, each in a process of its own.

    python -m benchmarks.real_model_runs load|script|sweep|default distilbert|dynamic|unet

`script` is what a user would write without opgauge. The sweeps end with a line of JSON about the
winner.
"""

import copy
import functools
import json
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.benchmark import Timer

import toolkit as tk
from benchmarks.models import distilbert, unet

CASES: dict[str, Callable[[], tk.Case]] = {
    "distilbert": distilbert,
    "dynamic": functools.partial(distilbert, dynamic=True),
    "unet": unet,
}
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
Call = Callable[[], Any]


def cast(case: tk.Case, dtype: torch.dtype) -> tuple[Any, tuple[Tensor, ...], dict[str, Tensor]]:
    """Only the positional inputs of these cases are floating-point."""
    model: Any = copy.deepcopy(case.model)
    return model.to(dtype), tuple(x.to(dtype) for x in case.args), dict(case.kwargs or {})


def eager(case: tk.Case, dtype: torch.dtype) -> Call:
    model, args, kwargs = cast(case, dtype)
    return lambda: model(*args, **kwargs)


def onnxruntime(case: tk.Case, dtype: torch.dtype) -> Call:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime as ort

    model, args, kwargs = cast(case, dtype)
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.onnx"
        torch.onnx.export(model, args, path, kwargs=kwargs, opset_version=22, verbose=False)
        session = ort.InferenceSession(path, options)
    pairs = zip(session.get_inputs(), (*args, *kwargs.values()), strict=True)
    feed = {port.name: tensor.numpy() for port, tensor in pairs}
    return lambda: session.run(None, feed)


def first_output(result: Any) -> Tensor:
    return result if isinstance(result, Tensor) else torch.as_tensor(result[0])


def measure(call: Call, reference: Tensor) -> str:
    error = (first_output(call()) - reference).norm() / reference.norm()
    seconds = Timer("call()", globals={"call": call}).blocked_autorange(min_run_time=2).median
    return f"error {error:.1e}, {1e3 * seconds:.3g} ms"


@torch.no_grad()
def script(case: tk.Case) -> None:
    reference = first_output(eager(case, torch.float64)())
    torch.set_num_threads(1)
    for precision, dtype in DTYPES.items():
        for backend in (eager, onnxruntime):
            try:
                result = measure(backend(case, dtype), reference)
            except Exception as error:
                result = f"failed with {type(error).__name__}"
            print(backend.__name__, precision, result, flush=True)


def sweep(case: tk.Case, *choices: list[str]) -> None:
    backends, precisions = choices or (None, None)
    rows = tk.sweep(case, backends, precisions, device="cpu", progress=False)
    columns = ["backend", "precision", "status", "error", "latency_ms"]
    figures = ["speedup", "speedup_low", "speedup_high"]
    print(rows[columns + figures].to_string(index=False))
    winner = tk.best(rows).iloc[0]
    print(
        json.dumps({name: winner[name] for name in ("backend", "precision", "machine", *figures)})
    )


def main(program: str, name: str) -> None:
    case = CASES[name]()
    if program == "script":
        script(case)
    elif program == "sweep":
        sweep(case, ["eager", "onnxruntime"], list(DTYPES))
    elif program == "default":
        sweep(case)


if __name__ == "__main__":
    main(*sys.argv[1:])
