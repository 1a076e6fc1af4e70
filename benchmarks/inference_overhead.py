"""Measures the time that `tk.inference` adds to a call of the bare backend.

    python -m benchmarks.inference_overhead

The bare call is `torch.compile`'s callable under `no_grad`, or ONNX Runtime's `session.run` with
its tensor conversions. The two sides take turns, and the median of the paired differences counts.
The exit status is 1 when that exceeds the budget.
"""

import argparse
import statistics
import sys
from collections.abc import Callable

import torch
from rich.console import Console
from rich.table import Table
from torch import Tensor, nn

import toolkit as tk
from toolkit.backends.contract import Program
from toolkit.backends.onnx.export import OPSET, to_onnx
from toolkit.backends.onnx.signature import input_name
from toolkit.backends.onnxruntime import OnnxRuntime
from toolkit.base.precisions import FP32
from toolkit.runner.machine import machine_name, versions
from toolkit.timing.paired import Work, median_interval, time_pair

BUDGET_US = 50.0
BUDGET_US_PER_PARAMETER = 0.5
CPU = torch.device("cpu")
WIDTH = 8  # The model is narrow, so that its own time does not hide the difference.

Call = Callable[[Tensor], Tensor]


def layers(count: int) -> nn.Sequential:
    pairs = [(nn.Linear(WIDTH, WIDTH), nn.ReLU()) for _ in range(count)]
    return nn.Sequential(*(module for pair in pairs for module in pair)).eval()


def bare_inductor(model: nn.Module, x: Tensor) -> Call:
    return torch.compile(model)


def bare_onnxruntime(model: nn.Module, x: Tensor) -> Call:
    program = Program(model, (x,), {}, FP32, CPU)
    # Use the backend's own session settings, so that only the wrapper differs.
    session = OnnxRuntime()._session(to_onnx(program, OPSET).path, program)
    name, outputs = input_name(0), [port.name for port in session.get_outputs()]
    return lambda x: torch.from_numpy(session.run(outputs, {name: x.numpy()})[0])


def measure(bare: Call, decorated: Call, x: Tensor, seconds: float) -> tuple[float, ...]:
    """Return the bare call's time and the added time with its 95% interval, in microseconds."""
    with torch.no_grad():
        torch.testing.assert_close(decorated(x), bare(x))
    timing = time_pair(
        Work(lambda: lambda: bare(x), torch.no_grad),
        Work(lambda: lambda: decorated(x)),
        CPU,
        seconds,
    )
    bases = [1e6 * statistics.median(block) for block in timing.baseline]
    calls = [1e6 * statistics.median(block) for block in timing.candidate]
    added = [call - base for call, base in zip(calls, bases, strict=True)]
    return statistics.median(bases), *median_interval(added)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3.0, help="the timing budget of a row")
    seconds = parser.parse_args().seconds
    torch.set_num_threads(1)
    torch.manual_seed(0)
    x = torch.randn(1, WIDTH)
    table = Table("backend", "parameters", "bare", "added", "95% interval", "budget", "within")
    over = False
    for backend, make_bare in (("inductor", bare_inductor), ("onnxruntime", bare_onnxruntime)):
        for model, frozen in ((layers(1), False), (layers(200), False), (layers(200), True)):
            # Share the layers, since the speed of a copy depends on its addresses.
            decorated = tk.inference(nn.Sequential(*model), backend=backend, frozen=frozen)
            base, low, added, high = measure(make_bare(model, x), decorated, x, seconds)
            parameters = len(list(model.parameters()))
            budget = BUDGET_US + BUDGET_US_PER_PARAMETER * parameters
            over |= added > budget
            figures = f"{base:.1f}", f"{added:.1f}", f"{low:.1f} to {high:.1f}", f"{budget:.0f}"
            name = f"{backend}, frozen" if frozen else backend
            table.add_row(name, str(parameters), *figures, "no" if added > budget else "yes")
    used = ", ".join(
        f"{k} {v}" for k, v in versions().items() if k.startswith(("py", "to", "onnxr"))
    )
    console = Console()
    console.print(f"{machine_name(CPU)}; {used}; one thread; microseconds a call")
    console.print(table)
    return int(over)


if __name__ == "__main__":
    sys.exit(main())
