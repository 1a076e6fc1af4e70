"""Run a suite on this machine and write its rows, with their details, to `data/`.

    python -m benchmarks.record_suite             # on the GPU if there is one
    python -m benchmarks.record_suite --suite quick --folder dry-run

It needs only what a sweep needs, so it runs from a plain checkout on a bare GPU host. With
`--store` it resumes, so a run that was cut short loses nothing.
"""

import argparse
import contextlib
import re
import shutil
import sqlite3
import tempfile
from pathlib import Path

import toolkit as tk
from toolkit.cases.catalog import FAMILIES, suite_makers
from toolkit.cases.targets import Target
from toolkit.limits import USUAL
from toolkit.runner.machine import default_precisions, find_device
from toolkit.store.exchange import export_file

_FUSED = ("conv3d", "fc_add_layer_norm", "instance_norm")
_SHAPES = [(4, 16, size, size) for size in (8, 16, 32, 64, 128, 256)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--suite", default="core")
    parser.add_argument("--device")
    parser.add_argument("--folder", type=Path, default=Path(__file__).parents[1] / "data")
    parser.add_argument("--store", type=Path, help="keep the rows here too, and resume from it")
    options = parser.parse_args()
    device, suite = find_device(options.device), options.suite

    def cases(*families: str) -> list[str]:
        return list(suite_makers(suite, families, 0, USUAL))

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
    with tempfile.TemporaryDirectory() as scratch:
        store = options.store or Path(scratch) / "runs.db"
        for target, mode, backends, precisions in sweeps:
            tk.sweep(
                target, backends, precisions, mode=mode, device=device, store=store, resume=True
            )
        df = tk.load(store)
        machine = re.sub(r"\W+", "-", re.split(r" on | \(", df["machine"].iloc[0])[0]).lower()
        path = options.folder / f"{suite}-{machine}.parquet"
        path.parent.mkdir(parents=True, exist_ok=True)
        copy = Path(shutil.copy(store, Path(scratch) / "copy.db"))
        with contextlib.closing(sqlite3.connect(copy)) as connection, connection:
            connection.execute("UPDATE trials SET artifact = NULL")  # A path on this machine.
        export_file(copy, path)
    print(df.groupby(["mode", "backend", "precision", "status"]).size().to_string(), path, sep="\n")


if __name__ == "__main__":
    main()
