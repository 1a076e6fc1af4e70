"""Runs this bundle with only openvino and NumPy: python run.py

Nothing here checks shapes. manifest.json lists those that each artifact takes.
"""

import sys
from pathlib import Path

import numpy as np

sys.modules.setdefault("openvino_telemetry", None)  # Or importing OpenVINO sends telemetry.
import openvino as ov

SETTINGS = {
    'INFERENCE_PRECISION_HINT': 'f32',
    'DYNAMIC_QUANTIZATION_GROUP_SIZE': 0,
    'PERFORMANCE_HINT': 'LATENCY',
    'NUM_STREAMS': 1,
    'INFERENCE_NUM_THREADS': 1,
    'ENABLE_HYPER_THREADING': True,
    'ENABLE_CPU_PINNING': False,
}


def load(path):
    core = ov.Core()
    model = core.compile_model(core.read_model(path), "CPU", SETTINGS)
    used = {name for port in model.inputs for name in port.names}

    def run(inputs):
        results = model({name: array for name, array in inputs.items() if name in used})
        return [results[name] for name in OUTPUTS]

    return run


INPUTS = ['x']
OUTPUTS = ['logits', 'hidden[0]']

if __name__ == "__main__":
    folder = Path(__file__).parent
    run, sample = load(folder / 'model.onnx'), np.load(folder / 'sample-0.npz')
    inputs = {name: sample["input:" + name] for name in INPUTS}
    for name, result in zip(OUTPUTS, run(inputs)):
        print(name, result.dtype, result.shape)
