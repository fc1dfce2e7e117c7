"""A finished classifier as one ONNX graph, with a script that runs it without torch."""
