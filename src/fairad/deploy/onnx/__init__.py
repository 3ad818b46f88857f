"""Build ONNX graphs of the detectors from standard operators. No code in this package affects a fit."""
