"""Run the `core` suite on this machine and write its rows to `data/`.

    python -m benchmarks.record_suite             # on the GPU if there is one
    python -m benchmarks.record_suite --suite quick --folder dry-run

It needs only what a sweep needs, so it runs from a plain checkout on a bare GPU host.
"""

import argparse
import re
import tempfile
from pathlib import Path

import pandas as pd

import toolkit as tk
from toolkit.runner.machine import default_precisions, find_device


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--suite", default="core")
    parser.add_argument("--device")
    parser.add_argument("--folder", type=Path, default=Path(__file__).parents[1] / "data")
    parser.add_argument("--store", type=Path, help="keep the rows and their details here too")
    options = parser.parse_args()
    device = find_device(options.device)
    sweeps = [
        (
            options.suite,
            "forward",
            "eager,inductor,onnxruntime,tensorrt",
            default_precisions(device),
        ),
        ("fc_add_layer_norm", "forward", "fused", default_precisions(device)),
        ("instance_norm", "backward", "eager,inductor", ["fp32", "fp16", "bf16"]),
        ("conv_norm_pool", "train", "eager,inductor", ["fp32", "amp-bf16", "o2-fp16"]),
    ]
    with tempfile.TemporaryDirectory() as scratch:
        store = options.store or Path(scratch) / "runs.db"
        df = pd.concat(
            tk.sweep(target, backends, precisions, mode=mode, device=device, store=store)
            for target, mode, backends, precisions in sweeps
        )
    machine = re.sub(r"\W+", "-", re.split(r" on | \(", df["machine"].iloc[0])[0]).lower()
    path = options.folder / f"{options.suite}-{machine}.csv"
    path.parent.mkdir(parents=True, exist_ok=True)
    # An artifact's path means nothing on another machine.
    df.drop(columns="artifact").to_csv(path, index=False, float_format="%.4g")
    print(df.groupby(["mode", "backend", "precision", "status"]).size().to_string(), path, sep="\n")


if __name__ == "__main__":
    main()
