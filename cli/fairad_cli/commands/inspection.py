"""Commands of the inspection study: `demo`, `run`, `scan`, `audit`, `download`, `split` and `import`."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Exit, Option

import fairad
from fairad_cli import options
from fairad_cli.options import DatasetOptions, SettingsOptions, SplitOptions, add_options


def demo(
    out: Annotated[Path, Option(metavar="DIR", help="The directory for the data, results and report.")] = Path(
        "fairad-demo"
    ),
) -> None:
    """Run both baselines and the gate on a small synthetic dataset."""
    from fairad_cli.output.run import finish_command, print_inspection_results

    demo_result = fairad.demo(out)
    print_inspection_results(demo_result.result)
    finish_command(
        demo_result.result,
        "The data is synthetic, so these results say nothing about real parts.",
        f"Open the report: {demo_result.report}",
    )


@add_options(DatasetOptions, SettingsOptions, SplitOptions)
def run(
    data: options.Data,
    models: Annotated[
        list[str] | None,
        Option(
            "--model",
            metavar="NAME",
            help="patchcore, cae, fusion, anomalib:NAME or module:Class; may be repeated. "
            "Settings may follow in brackets, as the result tables show them. Default: patchcore and cae.",
        ),
    ] = None,
    evaluate_on: Annotated[
        Literal["test", "validation"],
        Option(help="With validation, evaluate on the labeled validation set, and do not open the test set."),
    ] = "test",
    seeds: Annotated[
        list[int] | None,
        Option(
            "--seed",
            metavar="N",
            help="The seed of the model and of --shots, never of the split; may be repeated. Default: 42.",
        ),
    ] = None,
    shots: Annotated[
        list[int] | None,
        Option(metavar="K", help="Few-shot: fit on only K images, sampled with --seed; may be repeated."),
    ] = None,
    one_model: options.OneModel = False,
    false_alarms: Annotated[
        str | None,
        Option(
            metavar="RATE",
            help="The target false positive rate of a conformal threshold, such as 1% or 0.01. "
            "Default: a quantile threshold.",
        ),
    ] = None,
    region: options.Region = None,
    require_review: Annotated[
        bool, Option("--require-review", help="Run the other categories only after a `review` of the pilot.")
    ] = False,
    force: options.Force = False,
    device: options.Device = "auto",
    jobs: Annotated[int, Option(metavar="N", help="The number of runs to execute in parallel.")] = 1,
    cluster: Annotated[
        str | None, Option(metavar="ADDRESS", help="A Dask scheduler whose workers share this file system.")
    ] = None,
    warehouse: options.Warehouse = None,
    **shared_options: Any,
) -> None:
    """Fit, calibrate and test models under one protocol."""
    from fairad.runtime.workers import spawn_worker_early
    from fairad_warehouse.store import Warehouse

    # The worker's imports then overlap with those of this process. With a stored fit, no worker may be needed.
    is_patchcore_first = not models or models[0] == "patchcore"
    if is_patchcore_first and jobs == 1 and not cluster and not Warehouse(warehouse).fits_directory.exists():
        spawn_worker_early("patchcore", ("fairad.detectors.patchcore", "fairad.pipeline.worker_tasks"))

    from fairad_cli.output.run import finish_command, print_inspection_results, print_scan_messages

    result = fairad.run(
        data,
        models=models or (),
        evaluate_on=evaluate_on,
        seeds=seeds or (),
        shots=shots or (),
        one_model=one_model,
        false_alarms=false_alarms,
        region=region,
        require_review=require_review,
        force=force,
        jobs=jobs,
        cluster=cluster,
        device=device,
        warehouse=warehouse,
        on_scan=print_scan_messages,
        **shared_options,
    )
    print_inspection_results(result)
    finish_command(result)


@add_options(DatasetOptions)
def scan(
    data: options.Data,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="Write the list of images as a CSV table that `run` accepts.")
    ] = None,
    **shared_options: Any,
) -> None:
    """Show how each directory and file of a dataset is interpreted."""
    from fairad_cli.output.terminal import print_arrow_table, print_text

    result = fairad.scan(data, out=out, **shared_options)
    print_arrow_table(result.folders)
    print_text()
    print_text("\n".join(result.summary))
    if out:
        print_text(f"The table is in {out}. Edit it if necessary, and pass it to `fairad run`.")


@add_options(DatasetOptions, SettingsOptions)
def audit(
    data: options.Data,
    out: Annotated[Path | None, Option(metavar="FILE", help="Write the groups as CSV, for `run --groups`.")] = None,
    warehouse: options.Warehouse = None,
    **shared_options: Any,
) -> None:
    """Find data leakage from near-duplicate images. Exits with 1 if a group spans partitions or labels."""
    from fairad_cli.output.audit import print_audit

    result = fairad.audit(data, out=out, warehouse=warehouse, **shared_options)
    print_audit(result, out)
    raise Exit(0 if result.clean else 1)


def download(
    dataset: Annotated[str, Argument(metavar="DATASET", help="The dataset's name: mvtec.")],
    out: Annotated[Path, Option(metavar="DIR", help="The dataset's root directory.")] = Path("datasets/mvtec"),
    categories: options.Categories = None,
    url: Annotated[
        str | None, Option(metavar="URL", help="The archive's URL, such as that of a mirror. Default: MVTec's.")
    ] = None,
    sha256: Annotated[
        str | None, Option(metavar="HEX", help="The archive's SHA-256. Default: that of the official one.")
    ] = None,
    archive: Annotated[Path | None, Option(metavar="FILE", help="An archive that is already downloaded.")] = None,
) -> None:
    """Download MVTec AD (about 5 GB), verify its checksum and extract it."""
    from fairad.api.download import MVTEC_LICENSE, MVTEC_SHA256, MVTEC_URL
    from fairad_cli.output.terminal import print_text

    print_text(MVTEC_LICENSE, "yellow")
    dataset_root = fairad.download(
        dataset,
        out=out,
        categories=categories or (),
        url=url or MVTEC_URL,
        sha256=sha256 or MVTEC_SHA256,
        archive=archive,
    )
    print_text(f"The dataset is in {dataset_root}")


@add_options(DatasetOptions, SettingsOptions, SplitOptions)
def split(
    data: options.Data,
    out: options.OutputDirectory,
    shots: options.Shots = None,
    seed: Annotated[int, Option(metavar="N", help="The seed of --shots.")] = 42,
    one_model: options.OneModel = False,
    warehouse: options.Warehouse = None,
    **shared_options: Any,
) -> None:
    """Write the image lists of the fit, validation and test partitions, for code that runs outside fairad."""
    from fairad_cli.output.run import print_scan_messages
    from fairad_cli.output.terminal import print_arrow_table, print_text

    summary = fairad.split(
        data,
        out=out,
        shots=shots,
        seed=seed,
        one_model=one_model,
        warehouse=warehouse,
        on_scan=print_scan_messages,
        **shared_options,
    )
    print_arrow_table(summary)
    print_text(f"\nThe lists are in {out}")


@add_options(DatasetOptions, SettingsOptions, SplitOptions)
def import_maps(
    data: options.Data,
    name: Annotated[str, Option("--name", metavar="NAME", help="The model's name in the results.")],
    maps: Annotated[
        Path | None, Option(metavar="DIR", help="Anomaly maps, as CATEGORY/test/TYPE/ID.tiff or .npy.")
    ] = None,
    scores: Annotated[
        Path | None, Option(metavar="FILE", help="A path,score table. Default: each map's maximum.")
    ] = None,
    seed: Annotated[
        int | None, Option(metavar="N", help="Distinguishes repeated runs of a model. Default: 0, or 42 with --shots.")
    ] = None,
    shots: options.Shots = None,
    one_model: options.OneModel = False,
    warehouse: options.Warehouse = None,
    **shared_options: Any,
) -> None:
    """Evaluate anomaly maps and scores that were computed outside fairad."""
    from fairad_cli.output.run import finish_command, print_inspection_results, print_scan_messages

    result = fairad.import_maps(
        data,
        name=name,
        maps=maps,
        scores=scores,
        seed=seed,
        shots=shots,
        one_model=one_model,
        warehouse=warehouse,
        on_scan=print_scan_messages,
        **shared_options,
    )
    print_inspection_results(result)
    finish_command(result)
