"""Commands of the class-split and classification studies."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import fairad
from fairad_cli import options

Embeddings = Annotated[
    Path | None,
    Option(metavar="FILE", help="An .npy file of precomputed embeddings, with one row per row of the table."),
]
Skip = Annotated[
    list[str] | None, Option(metavar="GLOB", help="Directories, files or labels to ignore; may be repeated.")
]
Keep = Annotated[
    list[str] | None,
    Option(metavar="NAME", help="Accept this directory as a class despite its name or size; may be repeated."),
]


def class_split(
    data: Annotated[
        Path,
        Argument(metavar="DATA", help="A directory per class, a table, IDX files, CIFAR batches, .npz or Parquet."),
    ],
    spaces: Annotated[
        list[str] | None,
        Option(
            "--space",
            metavar="NAME",
            help="pixel, vae, dinov2, embedding or module:Class; may be repeated. "
            "Default: embedding if the data has embeddings, else pixel.",
        ),
    ] = None,
    scorers: Annotated[
        list[str] | None,
        Option(
            "--scorer",
            metavar="NAME",
            help="knn, iforest, lof or module:Class; may be repeated. Default: knn, iforest and lof.",
        ),
    ] = None,
    label: Annotated[str, Option(metavar="COL", help="The table's column of class labels.")] = "label",
    embeddings: Embeddings = None,
    groups: Annotated[
        Path | None, Option(metavar="FILE", help="A path,group table that says which images show the same part.")
    ] = None,
    skip: Skip = None,
    keep: Keep = None,
    leakage_only: Annotated[
        bool, Option("--leakage-only", help="Compute only the class leakage L_k; nothing is trained.")
    ] = False,
    seed: Annotated[
        int,
        Option(
            metavar="N", help="The seed of the isolation forest, the VAE and custom components, never of the split."
        ),
    ] = 42,
    settings: options.Settings = None,
    config: options.Config = None,
    device: options.Device = "auto",
    warehouse: options.Warehouse = None,
) -> None:
    """Check whether holding out one class as the anomaly is a valid benchmark on this data."""
    from fairad_cli.output.run import finish_command, print_scan_messages
    from fairad_cli.output.studies import print_class_split_results
    from fairad_cli.output.terminal import print_text

    def print_leakage(space: str, leakage: Any, chance_leakage: float) -> None:
        if not leakage_only:
            message = f"Leakage in {space} space is {leakage.value:.4f} (chance: {chance_leakage:.4f})"
            print_text(f"{message}; the sweep follows.", "dim", to_stderr=True)

    result = fairad.class_split(
        data,
        spaces=spaces or (),
        scorers=scorers or (),
        label=label,
        embeddings=embeddings,
        groups=groups,
        skip=skip or (),
        keep=keep or (),
        leakage_only=leakage_only,
        seed=seed,
        settings=settings or (),
        config=config,
        device=device,
        warehouse=warehouse,
        on_scan=print_scan_messages,
        on_leakage=print_leakage,
    )
    print_class_split_results(result)
    finish_command(result)


def classify(
    records: Annotated[
        Path, Argument(metavar="RECORDS", help="A table with an image or embedding column, or a directory per class.")
    ],
    label: Annotated[str | None, Option(metavar="COL", help="The column to predict. Default: label.")] = None,
    period: Annotated[
        str | None,
        Option(
            metavar="COL[,COL]",
            help="Also predict the period, from a date column or from columns of the first and the last year.",
        ),
    ] = None,
    links: Annotated[
        list[str] | None,
        Option("--link", metavar="COL", help="Group records with the same value in this column; may be repeated."),
    ] = None,
    collection: Annotated[
        str | None,
        Option(metavar="COL", help="The column of collection names: also train on one collection and test on another."),
    ] = None,
    ablations: Annotated[bool, Option("--ablations", help="Also evaluate four other embeddings.")] = False,
    embeddings: Embeddings = None,
    skip: Skip = None,
    keep: Keep = None,
    settings: options.Settings = None,
    config: options.Config = None,
    device: options.Device = "auto",
    warehouse: options.Warehouse = None,
) -> None:
    """Evaluate classifiers with a grouped split, which keeps related records in one partition."""
    from fairad_cli.output.run import finish_command
    from fairad_cli.output.studies import print_classification_results

    result = fairad.classify(
        records,
        label=label,
        period=period or (),
        links=links or (),
        collection=collection,
        ablations=ablations,
        embeddings=embeddings,
        skip=skip or (),
        keep=keep or (),
        settings=settings or (),
        config=config,
        device=device,
        warehouse=warehouse,
    )
    print_classification_results(result)
    finish_command(result)
