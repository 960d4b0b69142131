"""onnxruntime and its execution providers."""
