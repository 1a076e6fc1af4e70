"""Run a suite on this machine and write its rows, with their details, to `data/`.

    python -m benchmarks.record_suite             # on the GPU if there is one
    python -m benchmarks.record_suite --suite quick --folder dry-run

It needs only what a sweep needs, so it runs from a plain checkout on a bare GPU host. A run that is
cut short writes its rows to a `.partial.parquet` file, and with `--store` it resumes. It exits with
1 if a trial raised, crashed or hung; a wrong answer is a finding, and is recorded like any other.
"""

import argparse
import contextlib
import re
import shutil
import signal
import sqlite3
import sys
import tempfile
from pathlib import Path

import torch

import toolkit as tk
from toolkit.base.limits import DEFAULT_LIMITS
from toolkit.base.precisions import PRECISIONS
from toolkit.cases import models
from toolkit.cases.catalog import FAMILIES, suite_factories
from toolkit.cases.targets import Target
from toolkit.cli.streams import CHECK_FAILED, INTERRUPTED, tell
from toolkit.runner.machine import default_precisions, find_device
from toolkit.store.exchange import export_file

_FUSED = ("conv3d", "fc_add_layer_norm", "instance_norm")
_SHAPES = [(4, 16, size, size) for size in (8, 16, 32, 64, 128, 256)]
_SMALL_MODELS = ["models/unet", "models/minilm"]
_BROKEN = ("error", "crash", "timeout")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--suite", default="core")
    parser.add_argument("--device")
    parser.add_argument("--folder", type=Path, default=Path(__file__).parents[1] / "data")
    parser.add_argument("--store", type=Path, help="keep the rows here too, and resume from it")
    options = parser.parse_args()
    device, suite = find_device(options.device), options.suite
    broken, complete = 0, False
    with tempfile.TemporaryDirectory() as scratch:
        store = options.store or Path(scratch) / "runs.db"
        try:
            for target, mode, backends, precisions in _sweeps(suite, device):
                rows = tk.sweep(
                    target, backends, precisions, mode=mode, device=device, store=store, resume=True
                )
                broken += rows["status"].isin(_BROKEN).sum()
            if suite == models.SUITE and device.type == "cpu":  # The Trial page lists its layers.
                tk.explain(_SMALL_MODELS[0], "int8", backend="openvino", store=store)
            complete = True
        except KeyboardInterrupt:
            return INTERRUPTED
        finally:
            if store.exists():
                copy = Path(shutil.copy(store, Path(scratch) / "copy.db"))
                _export(copy, options.folder, suite, complete)
    if broken:
        tell(f"Trials that raised, crashed or hung: {broken}.")
    return CHECK_FAILED if broken else 0


def _sweeps(suite: str, device: torch.device) -> list[tuple[Target, str, str, list[str]]]:
    def cases(*families: str) -> list[str]:
        return list(suite_factories(suite, families, 0, DEFAULT_LIMITS))

    if suite == models.SUITE:
        return _model_sweeps(device)
    usual, on_gpu = default_precisions(device), device.type == "cuda"
    sweeps: list[tuple[Target, str, str, list[str]]] = [
        (cases(*FAMILIES), "forward", "eager,inductor,onnxruntime,tensorrt", usual),
        (cases(*_FUSED if on_gpu else _FUSED[1:2]), "forward", "fused", usual),
        (cases("instance_norm"), "backward", "eager,inductor", ["fp32", "fp16", "bf16"]),
        (cases("conv_norm_pool"), "train", "eager,inductor", ["fp32", "amp-bf16", "o2-fp16"]),
    ]
    if suite == "core":  # One swept parameter, for the Scaling page.
        grid = tk.grid("instance_norm", shape=_SHAPES)
        sweeps.append((grid, "forward", "eager,inductor,onnxruntime", ["fp32", "fp16"]))
    return sweeps


def _model_sweeps(device: torch.device) -> list[tuple[Target, str, str, list[str]]]:
    quantised = [name for name, precision in PRECISIONS.items() if precision.quantised]
    plain, *narrow = usual = default_precisions(device)
    runtimes, frozen = "onnxruntime,openvino", "inductor:freezing=true"
    if device.type == "cuda" or torch.cpu.get_capabilities().get("avx512_bf16"):
        backends = f"eager,inductor,{frozen},{runtimes},tensorrt"
        return [(models.SUITE, "forward", backends, [*usual, *quantised])]
    # Without 16-bit arithmetic, all of that takes hours. The most useful trials come first.
    sweeps: list[tuple[Target, str, list[str]]] = [
        (models.SUITE, runtimes, [plain, quantised[0]]),
        (models.SUITE, f"eager,{frozen}", [plain]),
        (_SMALL_MODELS, runtimes, [*quantised[1:], *narrow]),
        (_SMALL_MODELS[0], "tensorrt", [plain, *narrow, *quantised]),
        (_SMALL_MODELS, "inductor", [plain]),
        (_SMALL_MODELS, "eager", [*narrow, *quantised]),
    ]
    return [(target, "forward", backends, precisions) for target, backends, precisions in sweeps]


def _export(copy: Path, folder: Path, suite: str, complete: bool) -> None:
    """Export the rows. A partial run never replaces a whole one."""
    if (df := tk.load(copy)).empty:
        return
    machine = re.sub(r"\W+", "-", re.split(r" on | \(", df["machine"].iloc[0])[0]).lower()
    whole, part = (folder / f"{suite}-{machine}{kind}.parquet" for kind in ("", ".partial"))
    with contextlib.closing(sqlite3.connect(copy)) as connection, connection:
        # These hold this machine's paths and name.
        connection.execute("UPDATE trials SET artifact = NULL, traceback = NULL, host = NULL")
    export_file(copy, path := whole if complete else part)
    if complete:
        part.unlink(missing_ok=True)
    print(df.groupby(["mode", "backend", "precision", "status"]).size().to_string(), path, sep="\n")


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # As `timeout` and schedulers send.
    sys.exit(main())
