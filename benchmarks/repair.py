"""Times `repair` on MiniLM with an overflow planted in one layer, and shows what it keeps.

python -m benchmarks.repair [--backend inductor] [--sentences 8] [--layer 3]
"""

import argparse
import resource
import sys
import tempfile
import time
from pathlib import Path

import torch

import toolkit as tk

NAME = "sentence-transformers/all-MiniLM-L6-v2"
TARGET_S = 120
_TEXT = "The quick brown fox jumps over the lazy dog, and then sleeps in the sun all afternoon."
_GAIN = 2e4


def planted(layer: int = 3, sentences: int = 8) -> tuple[tk.Case, list[str]]:
    """Return the case, and the modules that handle values which float16 cannot hold."""
    import transformers

    model = transformers.AutoModel.from_pretrained(NAME).eval()
    block = model.encoder.layer[layer]
    with torch.no_grad():
        block.intermediate.dense.weight *= _GAIN
        block.intermediate.dense.bias *= _GAIN
        block.output.dense.weight /= _GAIN
    words = _TEXT.split()
    texts = [" ".join(words[index % 6 :]) for index in range(sentences)]
    batch = transformers.AutoTokenizer.from_pretrained(NAME)(
        texts, padding=True, return_tensors="pt"
    )
    parts = ("intermediate.dense", "intermediate.intermediate_act_fn", "output.dense")
    needed = [f"encoder.layer.{layer}.{part}" for part in parts]
    return tk.Case(model, kwargs=dict(batch), name="MiniLM"), needed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="eager")
    parser.add_argument("--sentences", type=int, default=8)
    parser.add_argument("--layer", type=int, default=3)
    options = parser.parse_args()
    case, needed = planted(options.layer, options.sentences)
    with tempfile.TemporaryDirectory() as folder:
        start, cpu = time.perf_counter(), _cpu_seconds()
        fixed = tk.repair(case, "fp16", 1e-2, backend=options.backend, store=Path(folder) / "r.db")
        seconds, cpu = time.perf_counter() - start, _cpu_seconds() - cpu
    print(fixed.message)
    print(f"{fixed.passes} search passes, {cpu:.0f} CPU-seconds, {seconds:.0f} s of {TARGET_S}")
    exact = fixed.keep_fp32 == needed
    print("It keeps just the modules that need it." if exact else f"Expected: {needed}")
    return 0 if exact and fixed.met and seconds <= TARGET_S else 1


def _cpu_seconds() -> float:
    """Return the CPU time used, including the worker's once it has ended."""
    usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return sum(usage.ru_utime + usage.ru_stime for usage in usages)


if __name__ == "__main__":
    sys.exit(main())
