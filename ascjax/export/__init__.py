"""Writing a model as ONNX or StableHLO."""
