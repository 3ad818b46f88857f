"""Commands for a production line: fitting, testing, updating and deploying a model."""

import warnings
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Exit, Option

import fairad
from fairad_cli import options
from fairad_cli.options import DatasetOptions, GroupingOptions, SettingsOptions, add_options

Model = Annotated[
    str, Argument(metavar="MODEL", help="NAME, NAME@2, a prefix of a fit id or a run id, or a directory from `export`.")
]
Threshold = Annotated[
    float | None,
    Option(metavar="X", help="A manual threshold that replaces the calibrated one; it is recorded as manual."),
]


@add_options(DatasetOptions, SettingsOptions, GroupingOptions)
def fit(
    data: Annotated[
        Path,
        Argument(
            metavar="DATA",
            help="A directory of normal (good) images, or a dataset whose normal training images are used.",
        ),
    ],
    name: Annotated[
        str | None,
        Option(
            "--name",
            metavar="NAME",
            help="The model's name, of which this fit becomes the next version. Default: the category's name.",
        ),
    ] = None,
    model: Annotated[str, Option(metavar="NAME", help="Any model that `run` accepts.")] = "fusion",
    false_alarms: Annotated[
        str | None,
        Option(
            metavar="RATE",
            help="The target false positive rate, such as 1% or 0.01. "
            "Default: 5%, or the lowest that the image count allows.",
        ),
    ] = None,
    max_latency: Annotated[
        float | None,
        Option(
            metavar="MS",
            help="The latency budget for one image. fusion selects its most accurate recipe that meets it.",
        ),
    ] = None,
    region: options.Region = None,
    seed: Annotated[int, Option(metavar="N", help="The seed of the model, never of the folds.")] = 42,
    force: options.Force = False,
    device: options.Device = "auto",
    warehouse: options.Warehouse = None,
    **shared_options: Any,
) -> None:
    """Fit a model on normal images only, with a conformal threshold for a target false positive rate."""
    from fairad_cli.output.fit import format_next_steps, print_fit_results
    from fairad_cli.output.run import finish_command, print_scan_messages

    result = fairad.fit(
        data,
        name=name,
        model=model,
        false_alarms=false_alarms,
        max_latency=max_latency,
        region=region,
        seed=seed,
        force=force,
        device=device,
        warehouse=warehouse,
        on_scan=print_scan_messages,
        **shared_options,
    )
    print_fit_results(result)
    finish_command(result, *format_next_steps(result))


@add_options(DatasetOptions, SettingsOptions, GroupingOptions)
def test(
    model: Model,
    data: options.Data,
    image_only: options.ImageOnly = False,
    device: options.Device = "auto",
    warehouse: options.Warehouse = None,
    **shared_options: Any,
) -> None:
    """Evaluate a stored model and its threshold on labeled data that it has not seen."""
    from fairad_cli.output.run import finish_command, print_error_rates, print_inspection_results, print_scan_messages

    result = fairad.test(
        model,
        data,
        image_only=image_only,
        device=device,
        warehouse=warehouse,
        on_scan=print_scan_messages,
        **shared_options,
    )
    print_inspection_results(result)
    print_error_rates(result)
    finish_command(result)


def stress(
    run: options.Run,
    conditions: Annotated[
        list[str] | None,
        Option(
            "--condition",
            metavar="NAME",
            help="brightness, contrast, defocus, noise, jpeg, shift or turn; may be repeated. Default: all.",
        ),
    ] = None,
    pixel_metrics: Annotated[
        bool, Option("--pixel-metrics", help="Also compute pixel metrics; masks are transformed with their images.")
    ] = False,
    data: Annotated[Path | None, Option(metavar="DIR", help="The run's dataset, if it has moved.")] = None,
    device: options.Device = "auto",
    warehouse: options.Warehouse = None,
) -> None:
    """Test a run's model and threshold under changes of lighting, focus, noise and position."""
    from fairad_cli.output.run import finish_command, print_stress_results

    result = fairad.stress(
        run, conditions=conditions or (), pixel_metrics=pixel_metrics, data=data, device=device, warehouse=warehouse
    )
    print_stress_results(result)
    finish_command(result)


def export(
    run: options.Run,
    out: options.OutputDirectory,
    threshold: Threshold = None,
    no_onnx: Annotated[bool, Option("--no-onnx", help="Omit model.onnx; the export then needs fairad.")] = False,
    portable: Annotated[
        bool, Option("--portable", help="Fix the input size and use float32 only, for OpenCV DNN and TensorRT.")
    ] = False,
    image_size: Annotated[
        str | None, Option(metavar="WIDTHxHEIGHT", help="The input size for --portable. Default: the fit images' size.")
    ] = None,
    pictures: Annotated[bool, Option("--pictures", help="Show a few of the run's images on the model card.")] = False,
    submission: Annotated[
        Path | None,
        Option(
            metavar="DATA",
            help="The root directory of MVTec AD 2: write a submission for its private images instead of the model.",
        ),
    ] = None,
    warehouse: options.Warehouse = None,
) -> None:
    """Export a model as one parity-checked ONNX file, with its model card, tables and maps."""
    from fairad_cli.output.terminal import print_text, print_warning
    from fairad_warehouse.export_record import read_export_record

    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", fairad.FairadWarning)
        output_directory = fairad.export(
            run,
            out=out,
            threshold=threshold,
            onnx=not no_onnx,
            portable=portable,
            image_size=image_size,
            pictures=pictures,
            submission=submission,
            warehouse=warehouse,
        )
    for warning in caught_warnings:
        print_warning(str(warning.message))
    if record := read_export_record(output_directory):
        print_text(record.summary, "green" if record.onnx else "yellow")
        if record.latency:
            print_text(f"Latency of the ONNX file: {record.latency}.")
    print_text(f"Wrote {output_directory}")


def predict(
    run: Model,
    images: Annotated[list[Path], Argument(metavar="IMAGE_OR_DIR", help="Image files, or directories of them.")],
    heatmaps: Annotated[
        Path | None, Option(metavar="DIR", help="Write heatmap overlays to this new or empty directory.")
    ] = None,
    defects: Annotated[
        Path | None,
        Option(metavar="FILE", help="Write each defect's box, area, center and peak to this .csv or .json file."),
    ] = None,
    maps: Annotated[
        Path | None, Option(metavar="DIR", help="Write the raw anomaly maps as TIFF to this new or empty directory.")
    ] = None,
    threshold: Threshold = None,
    output_format: options.RowFormat = "table",
    device: options.Device = "auto",
    warehouse: options.Warehouse = None,
) -> None:
    """Apply a stored detector or classifier to new images."""
    from fairad_cli.output.predictions import print_predictions
    from fairad_cli.output.terminal import print_warning

    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always", fairad.FairadWarning)
        predictions = fairad.predict(
            run,
            images,
            heatmaps=heatmaps,
            defects=defects or False,
            maps=maps,
            threshold=threshold,
            device=device,
            warehouse=warehouse,
        )
    print_predictions(predictions, output_format, has_heatmaps=heatmaps is not None)
    for warning in caught_warnings:
        print_warning(str(warning.message))


def models(output_format: options.RowFormat = "table", warehouse: options.WarehouseOrBundle = None) -> None:
    """List the versions of each named model, with their status and their latest test."""
    from fairad_cli.output.models import print_models
    from fairad_cli.output.terminal import print_arrow_table

    table = fairad.models(warehouse=warehouse)
    if output_format == "table":
        print_models(table)
    else:
        print_arrow_table(table, output_format)


@add_options(DatasetOptions, GroupingOptions)
def update(
    model: Annotated[str, Argument(metavar="MODEL", help="NAME, NAME@2, or a prefix of a fit id or a run id.")],
    data: Annotated[Path, Argument(metavar="DATA", help="A directory or table of labeled images.")],
    false_alarms: Annotated[
        str | None, Option(metavar="RATE", help="The target false positive rate. Default: the model's.")
    ] = None,
    name: Annotated[
        str | None, Option("--name", metavar="NAME", help="The name for a model that has none, as from `run`.")
    ] = None,
    max_latency: Annotated[
        float | None, Option(metavar="MS", help="The latency budget for one image. Default: the model's.")
    ] = None,
    settings: Annotated[
        list[str] | None, Option("--set", metavar="KEY=FILE", help="The model's custom weights, if it has any.")
    ] = None,
    device: options.Device = "auto",
    warehouse: options.Warehouse = None,
    **shared_options: Any,
) -> None:
    """Fit a model's next version: train on its false positives, and keep its false negatives as regression cases."""
    from fairad_cli.output.run import finish_command, print_scan_messages
    from fairad_cli.output.update import format_next_steps, print_update_result

    result = fairad.update(
        model,
        data,
        false_alarms=false_alarms,
        name=name,
        max_latency=max_latency,
        settings=settings or (),
        device=device,
        warehouse=warehouse,
        on_scan=print_scan_messages,
        **shared_options,
    )
    print_update_result(result)
    finish_command(result, *format_next_steps(result))


@add_options(DatasetOptions, GroupingOptions)
def diff(
    old: Annotated[str, Argument(metavar="OLD", help="The model in use: NAME@1, an id, or a directory from `export`.")],
    new: Annotated[str, Argument(metavar="NEW", help="The model that would replace it.")],
    data: options.Data,
    margin: Annotated[
        str | None,
        Option(
            metavar="RATE", help="The non-inferiority margin: the acceptable increase of each error rate. Default: 2%."
        ),
    ] = None,
    output_format: Annotated[Literal["table", "json"], Option("--format", help="The output format.")] = "table",
    device: options.Device = "auto",
    warehouse: options.Warehouse = None,
    **shared_options: Any,
) -> None:
    """Test whether a new model is non-inferior to the old one, on data that neither has seen. Exits with 1 if not."""
    from fairad_cli.output.diff import print_diff, print_diff_json
    from fairad_cli.output.run import print_scan_messages

    is_json = output_format == "json"
    result = fairad.diff(
        old,
        new,
        data,
        margin=margin,
        device=device,
        warehouse=warehouse,
        on_scan=None if is_json else print_scan_messages,
        **shared_options,
    )
    if is_json:
        print_diff_json(result)
    else:
        print_diff(result, old, new)
    raise Exit(0 if result.ok else 1)
