"""The ONNX export that ONNX Runtime and TensorRT share."""
