"""Arguments and options that several commands share."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

_DATASET_PANEL = "Dataset"

Data = Annotated[
    Path, Argument(metavar="DATA", help="A dataset directory, one category's directory, or a table of images.")
]
Run = Annotated[str, Argument(metavar="RUN", help="NAME, NAME@2, or a prefix of a run id or a fit id.")]
Warehouse = Annotated[
    Path | None, Option(metavar="DIR", help="The results directory. Default: $FAIRAD_WAREHOUSE, else ./fairad-results.")
]
WarehouseOrBundle = Annotated[
    Path | None,
    Option(
        metavar="PATH",
        help="The results directory, or a bundle's ZIP file. Default: $FAIRAD_WAREHOUSE, else ./fairad-results.",
    ),
]
Categories = Annotated[
    list[str] | None, Option("--category", metavar="NAME", help="Use only this category; may be repeated.")
]
Settings = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Override a setting, as SECTION.KEY=VALUE; may be repeated."),
]
Config = Annotated[Path | None, Option(metavar="FILE", help="A TOML file of settings, which --set overrides.")]
Device = Annotated[str, Option(metavar="NAME", help="auto, cpu, cuda or mps.")]
Region = Annotated[
    Path | None, Option(metavar="MASK", help="The region of interest: the white area of this mask image.")
]
ImageOnly = Annotated[
    bool, Option("--image-only", help="Evaluate image scores only; needs no masks.", rich_help_panel=_DATASET_PANEL)
]
MaxFalseAlarms = Annotated[
    str | None,
    Option(metavar="RATE", help="The highest acceptable false positive rate (good parts rejected), such as 2%."),
]
MaxEscapes = Annotated[
    str | None, Option(metavar="RATE", help="The highest acceptable false negative rate (defective parts passed).")
]
MaxLatency = Annotated[
    float | None, Option(metavar="MS", help="The highest acceptable latency for one image, in milliseconds.")
]
Force = Annotated[bool, Option("--force", help="Fit again even if the fit is stored.")]
OneModel = Annotated[bool, Option("--one-model", help="Multi-class: one fit and one threshold for all categories.")]
Shots = Annotated[int | None, Option(metavar="K", help="Few-shot: only K of the fit images, sampled with --seed.")]
OutputDirectory = Annotated[Path, Option("--out", metavar="DIR", help="A new or empty directory.")]
RowFormat = Annotated[Literal["table", "csv", "json"], Option("--format", help="The output format.")]


def _make_glob_option(help_text: str) -> Any:
    return Option(metavar="GLOB", help=help_text, rich_help_panel=_DATASET_PANEL)


def _make_dataset_flag(name: str, help_text: str) -> Any:
    return Option(name, help=help_text, rich_help_panel=_DATASET_PANEL)


@dataclass(frozen=True)
class DatasetOptions:
    """Options of every command that reads a dataset."""

    categories: Categories = None
    layout: Annotated[
        str | None,
        Option(
            metavar="NAME", help="folders, table, visa or realiad. Default: detected.", rich_help_panel=_DATASET_PANEL
        ),
    ] = None
    good: Annotated[
        list[str] | None, _make_glob_option("Directories, files or labels of normal images; may be repeated.")
    ] = None
    bad: Annotated[
        list[str] | None, _make_glob_option("Directories, files or labels of anomalous images; may be repeated.")
    ] = None
    skip: Annotated[list[str] | None, _make_glob_option("Directories, files or labels to ignore; may be repeated.")] = (
        None
    )


@dataclass(frozen=True)
class SettingsOptions:
    settings: Settings = None
    config: Config = None


@dataclass(frozen=True)
class GroupingOptions:
    groups: Annotated[
        Path | None,
        Option(
            metavar="FILE",
            help="A path,group table that says which images show the same part, as from `audit --out`.",
            rich_help_panel=_DATASET_PANEL,
        ),
    ] = None
    unlinked: Annotated[bool, _make_dataset_flag("--unlinked", "Do not group near-duplicate images.")] = False


@dataclass(frozen=True)
class SplitOptions(GroupingOptions):
    """Options of the commands that split a dataset into fit, validation and test partitions."""

    image_only: ImageOnly = False
    drop_leaks: Annotated[
        bool,
        _make_dataset_flag(
            "--drop-leaks", "Exclude training images whose group occurs in the test set, instead of failing."
        ),
    ] = False
    own_data: Annotated[
        bool, _make_dataset_flag("--own-data", "Accept a category that has an MVTec AD name but other images.")
    ] = False


def add_options(*option_groups: type) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Add the fields of the dataclasses `option_groups` to a command's options.

    The command's last parameter must be `**shared_options`. It receives the fields that are not None, whose names are
    keyword parameters of the library function.
    """
    shared_parameters = [
        parameter for group in option_groups for parameter in inspect.signature(group).parameters.values()
    ]

    def decorate_command(command: Callable[..., None]) -> Callable[..., None]:
        @wraps(command)
        def call_command(**arguments: Any) -> None:
            for parameter in shared_parameters:
                if arguments[parameter.name] is None:
                    del arguments[parameter.name]
            command(**arguments)

        *named_parameters, _ = inspect.signature(command).parameters.values()
        parameters = [*named_parameters, *shared_parameters]
        call_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        call_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return call_command

    return decorate_command
