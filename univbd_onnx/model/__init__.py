"""An ONNX file becomes a classifier that torch can differentiate and onnxruntime can check."""
