"""Commands that read or maintain the warehouse."""

import sys
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Exit, Option, confirm

import fairad
from fairad_cli import options

_Renames = Annotated[
    list[str] | None,
    Option("--rename", metavar="OLD=NEW", help="Rename a model, category or metric; repeat it in the desired order."),
]


def validate(
    runs: Annotated[
        list[str] | None,
        Argument(
            metavar="RUN",
            help="Model names, prefixes of ids, or directories from `export`. Default: all current runs.",
        ),
    ] = None,
    deep: Annotated[
        bool, Option("--deep", help="Also recompute pixel metrics, and hash the maps, models and dataset.")
    ] = False,
    max_false_alarms: options.MaxFalseAlarms = None,
    max_escapes: options.MaxEscapes = None,
    max_latency: options.MaxLatency = None,
    as_json: Annotated[bool, Option("--json", help="Print every check as JSON.")] = False,
    warehouse: options.WarehouseOrBundle = None,
) -> None:
    """Check that the results pass the gate and meet any limits. Exits with 1 if not."""
    from fairad_cli.output import gate

    verdict = fairad.validate(
        runs or (),
        deep=deep,
        max_false_alarms=max_false_alarms,
        max_escapes=max_escapes,
        max_latency=max_latency,
        warehouse=warehouse,
    )
    if as_json:
        sys.stdout.write(gate.format_verdict_json(verdict))
    else:
        gate.print_checklist(verdict)
        gate.print_verdict(verdict)
        gate.print_requirements(verdict)
    raise Exit(0 if verdict.passed and verdict.meets_requirements else 1)


def sql(
    query: Annotated[str, Argument(metavar="QUERY", help="DuckDB SQL, such as 'FROM summary' or 'SHOW TABLES'.")],
    output_format: options.RowFormat = "table",
    warehouse: options.WarehouseOrBundle = None,
) -> None:
    """Query the tables and views."""
    from fairad_cli.output.terminal import print_arrow_table

    print_arrow_table(fairad.sql(query, warehouse=warehouse), output_format)


def compare(
    runs: Annotated[
        list[str] | None,
        Argument(metavar="RUN", help="Model names, or prefixes of run ids. Default: all current runs."),
    ] = None,
    metric: Annotated[
        str | None,
        Option(metavar="NAME", help="The metric to rank by. Default: the study's primary metric, such as image_auroc."),
    ] = None,
    study: Annotated[
        str | None,
        Option(metavar="NAME", help="inspection, classification, class-split or stress. Default: the first with runs."),
    ] = None,
    categories: options.Categories = None,
    output_format: Annotated[
        Literal["table", "markdown", "latex", "csv"], Option("--format", help="The output format.")
    ] = "table",
    differences: Annotated[
        bool, Option("--differences", help="With csv: print the pairwise differences instead of the leaderboard.")
    ] = False,
    paper: Annotated[
        bool, Option("--paper", help="Print a table for a paper: each metric with its interval, by category.")
    ] = False,
    paper_metrics: Annotated[
        list[str] | None, Option("--show", metavar="METRIC", help="A metric for the --paper table; may be repeated.")
    ] = None,
    rename: _Renames = None,
    uncertainty: Annotated[
        Literal["interval", "sd", "none"] | None,
        Option(help="What follows each value of the --paper table; sd is over seeds. Default: interval."),
    ] = None,
    columns: Annotated[
        Literal["metrics", "models"] | None, Option(help="The columns of the --paper table. Default: metrics.")
    ] = None,
    warehouse: options.WarehouseOrBundle = None,
) -> None:
    """Rank the models, and test whether their differences are significant."""
    from fairad_cli.output.comparison import print_comparison, print_paper_tables

    comparison = fairad.compare(
        runs or (),
        metric=metric,
        categories=categories or (),
        study=study,
        paper=bool(paper or uncertainty or columns),
        rename=rename or (),
        show=paper_metrics or (),
        warehouse=warehouse,
    )
    if comparison.paper:
        print_paper_tables(comparison, output_format, uncertainty or "interval", columns or "metrics")
    else:
        print_comparison(comparison, output_format, differences)


def report(
    model: Annotated[
        str | None, Argument(metavar="MODEL", help="Show only this model: NAME, NAME@2, an id or an export.")
    ] = None,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="The HTML file to write. Default: fairad-report.html.")
    ] = None,
    figures: Annotated[
        Path | None,
        Option(
            metavar="DIR", help="Write figures for a paper, as PDF and PNG. The report then needs --out or a limit."
        ),
    ] = None,
    rename: _Renames = None,
    max_false_alarms: options.MaxFalseAlarms = None,
    max_escapes: options.MaxEscapes = None,
    max_latency: options.MaxLatency = None,
    warehouse: options.Warehouse = None,
) -> None:
    """Write a self-contained HTML report on the current runs, with a view to review the test images."""
    from fairad_cli.output.terminal import print_text

    result = fairad.report(
        model,
        out=out,
        figures=figures,
        rename=rename or (),
        max_false_alarms=max_false_alarms,
        max_escapes=max_escapes,
        max_latency=max_latency,
        warehouse=warehouse,
    )
    if isinstance(result, Path):
        print_text(f"Wrote {result}")
        return
    for file in result.files:
        if file.suffix != ".png":
            print_text(f"Wrote {file} and .png" if file.suffix == ".pdf" else f"Wrote {file}")
    for message in result.messages:
        print_text(message, "yellow", to_stderr=True)


def review(
    run: options.Run,
    by: Annotated[str, Option(metavar="NAME", help="The reviewer's name.")],
    warehouse: options.Warehouse = None,
) -> None:
    """Sign off a pilot run, or the corrected labels of a test."""
    from fairad_cli.output.terminal import print_text

    decision = fairad.review(run, by=by, warehouse=warehouse)
    print_text(f"Run {decision.run_id} is signed off by {decision.reviewer}.")


def retire(
    run: options.Run,
    why: Annotated[str, Option(metavar="TEXT", help="The reason, which is stored with the decision.")],
    warehouse: options.Warehouse = None,
) -> None:
    """Exclude a run or a model version from the results, and keep its files. A model's name rolls back one version."""
    from fairad_cli.output.models import describe_retirement
    from fairad_cli.output.terminal import print_text
    from fairad_warehouse.store import Warehouse

    decision = fairad.retire(run, why=why, warehouse=warehouse)
    print_text(describe_retirement(decision.run_id, Warehouse(warehouse)))


def bundle(
    out: Annotated[Path, Option(metavar="FILE", help="The ZIP file to write.")] = Path("results.zip"),
    warehouse: options.Warehouse = None,
) -> None:
    """Write the results to one ZIP file that others can validate. It has no images, maps or weights."""
    import shlex

    from rich.filesize import decimal

    from fairad_cli.output.gate import print_verdict
    from fairad_cli.output.terminal import print_text

    result = fairad.bundle(out=out, warehouse=warehouse)
    print_verdict(result.verdict)
    print_text(f"Wrote {result.path} ({decimal(result.byte_count)}).\nSHA-256: {result.sha256}")
    print_text(f"A reader checks it with: fairad validate --warehouse {shlex.quote(str(result.path))}", "dim")
    raise Exit(0 if result.verdict.passed else 1)


def merge(
    source: Annotated[str, Argument(metavar="OTHER_WAREHOUSE", help="The results directory to copy from.")],
    warehouse: options.Warehouse = None,
) -> None:
    """Copy the fits, runs and named models of another warehouse, or list the conflicts."""
    from fairad_cli.output.merge import print_merge_result

    result = fairad.merge(source, warehouse=warehouse)
    print_merge_result(result)
    raise Exit(0 if result.ok else 1)


def prune(
    dry_run: Annotated[bool, Option("--dry-run", help="List what would be deleted, and delete nothing.")] = False,
    yes: Annotated[bool, Option("--yes", help="Delete without asking.")] = False,
    warehouse: options.Warehouse = None,
) -> None:
    """Delete caches, and the weights and maps of retired models. Tables are kept."""
    from fairad_cli.output.prune import describe_prune_total, print_prune_entries, print_prune_summary

    is_listed = False

    def confirm_deletion(listing: fairad.PruneResult) -> bool:
        nonlocal is_listed
        print_prune_entries(listing)
        is_listed = True
        if not (sys.stdin and sys.stdin.isatty()):
            raise fairad.InputError("Nothing was deleted: there is no terminal to ask on. Pass --yes, or --dry-run.")
        # The prompt goes to stderr, so that it is visible when stdout is redirected.
        return confirm(f"Delete {describe_prune_total(listing)}? This cannot be undone.", err=True)

    result = fairad.prune(dry_run=dry_run, yes=yes, confirm=confirm_deletion, warehouse=warehouse)
    if not is_listed:
        print_prune_entries(result)
    print_prune_summary(result)
