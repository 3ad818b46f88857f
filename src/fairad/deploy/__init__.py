"""Deployment of a stored model: ONNX export, prediction, defect localization and drift detection."""
