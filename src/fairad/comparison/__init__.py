"""Statistical comparison of stored runs. Nothing in this package imports torch or TensorFlow."""
