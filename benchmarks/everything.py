"""Run sequentially all benchmarks that need only the test datasets. Use an otherwise idle machine.

python benchmarks/everything.py
"""

import subprocess
import sys
from pathlib import Path

_SCRIPT_NAMES = (
    "main_job", "commands", "coreset", "on_bottle", "cae_recipes", "audit", "class_splits", "paintings",
    "large_inputs", "many_runs", "kills", "scan", "label_intervals", "class_split_claims",
)  # fmt: skip


def main():
    failed_names = []
    for name in _SCRIPT_NAMES:
        print(f"\n{name}", flush=True)
        if subprocess.run([sys.executable, Path(__file__).with_name(f"{name}.py")]).returncode:
            failed_names.append(name)
    if failed_names:
        sys.exit(f"Failed benchmarks: {', '.join(failed_names)}")


if __name__ == "__main__":
    main()
