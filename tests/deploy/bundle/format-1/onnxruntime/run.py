"""Runs this bundle with only onnxruntime and NumPy: python run.py

Nothing here checks shapes. manifest.json lists those that each artifact takes.
"""

import os
from pathlib import Path

import numpy as np

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime as ort


def load(path):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(path, options, ['CPUExecutionProvider'], disabled_optimizers=['MatMulAddFusion', 'SkipLayerNormFusion'])
    return lambda inputs: session.run(OUTPUTS, inputs)


INPUTS = ['x']
OUTPUTS = ['logits', 'hidden[0]']

if __name__ == "__main__":
    folder = Path(__file__).parent
    run, sample = load(folder / 'model.onnx'), np.load(folder / 'sample-0.npz')
    inputs = {name: sample["input:" + name] for name in INPUTS}
    for name, result in zip(OUTPUTS, run(inputs)):
        print(name, result.dtype, result.shape)
