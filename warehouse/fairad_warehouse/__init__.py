"""The results directory: publishes fits and runs, loads them into DuckDB, and evaluates the SQL gate."""
