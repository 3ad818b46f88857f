"""Evaluation of stored results beyond the SQL checks: recomputation, error-rate limits and robustness."""
