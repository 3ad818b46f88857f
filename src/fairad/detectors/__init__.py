"""The `Detector` interface and the built-in detectors."""
