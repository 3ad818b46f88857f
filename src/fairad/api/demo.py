"""`fairad.demo`: run both baselines, the gate and the report on a small synthetic dataset."""

from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from fairad.api.report import report
from fairad.api.run import run
from fairad.data.synthetic import generate_synthetic_category
from fairad.runtime.arguments import PathLike
from fairad.runtime.results import RunResult
from fairad_schemas.display import TabularResult
from fairad_warehouse.files import create_directory_atomically

_SHORT_TRAINING_SETTINGS = {"cae.steps": 600}


@dataclass(frozen=True, repr=False)
class Demo(TabularResult):
    """The result of `fairad.demo`.

    Attributes:
        data: The directory of the synthetic category.
        result: The runs of both baselines.
        report: The path of the HTML report.
    """

    data: Path
    result: RunResult
    report: Path

    def _format_headline(self) -> str:
        return f"{self.result._format_headline()}, report in {self.report}"

    def _get_table(self) -> pa.Table:
        return self.result.summary

    def _get_display_table(self) -> pa.Table:
        return self.result._get_display_table()


def demo(out: PathLike = "fairad-demo") -> Demo:
    """Generate a synthetic dataset, evaluate both baselines on it, and write the report.

    Args:
        out: The directory for the dataset, the report and a warehouse that is separate from any real results.

    Returns:
        The runs, and the paths of the dataset and the report.
    """
    data_directory = Path(out, "synthetic", "synthetic_washer")
    if not data_directory.exists():
        with create_directory_atomically(data_directory) as temporary_directory:
            generate_synthetic_category(temporary_directory)
    result = run(data_directory, settings=_SHORT_TRAINING_SETTINGS, warehouse=Path(out, "results"))
    report_path = report(out=Path(out, "report.html"), warehouse=result.warehouse)
    return Demo(data_directory, result, report_path)
