"""Writes the lines that run a bundle with only its runtime and NumPy."""

from pathlib import Path

from toolkit.backends.saved import Ports, Saved, find_runtime, onnx_file
from toolkit.deploy.bundle.manifest import FILE as MANIFEST

FILE = "run.py"

_TEMPLATE = '''\
"""Runs this bundle with only {runtime} and NumPy: python run.py

Nothing here checks shapes. {manifest} lists those that each artifact takes.
"""

{imports}from pathlib import Path

import numpy as np

{load}

INPUTS = {inputs!r}
OUTPUTS = {outputs!r}

if __name__ == "__main__":
    folder = Path(__file__).parent
    run, sample = load(folder / {file!r}), np.load(folder / {sample!r})
    inputs = {{name: sample["input:" + name] for name in INPUTS}}{pairs}
    for name, result in zip(OUTPUTS, run(inputs)):
        print(name, result.dtype, result.shape)
'''
_PAIRS = """
    for name in {names!r}:  # A complex number goes in and comes out as a pair of reals.
        inputs[name] = np.stack([inputs[name].real, inputs[name].imag], -1)"""


def write_script(folder: Path, saved: Saved, ports: Ports, sample: str) -> None:
    """`saved` is the artifact that takes the sample. Nothing is written if it needs torch."""
    if not (load := find_runtime(saved.runtime).script(saved)):
        return
    inputs, outputs = onnx_file.names(ports)
    pairs = [port.name for port in ports.inputs if port.dtype.startswith("complex")]
    text = _TEMPLATE.format(
        runtime=saved.runtime,
        manifest=MANIFEST,
        imports="".join(f"import {name}\n" for name in ("os", "sys") if load.startswith(name)),
        load=load,
        inputs=inputs,
        outputs=outputs,
        file=saved.file,
        sample=sample,
        pairs=_PAIRS.format(names=pairs) if pairs else "",
    )
    (folder / FILE).write_text(text, encoding="utf-8")
