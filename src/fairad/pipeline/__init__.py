"""The pipeline behind `run`, `fit`, `test`, `stress` and `import`.

Read `prepare.py`, `train.py`, `thresholds.py` and `evaluate.py`, in that order.
"""
