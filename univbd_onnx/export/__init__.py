"""Models in other formats become ONNX, through their makers' exporters. No code from a model's files is run."""
