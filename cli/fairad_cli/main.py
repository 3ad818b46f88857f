"""The entry point: registers the commands, and turns exceptions into short messages and exit statuses."""

import gc
import io
import logging
import os
import signal
import sys
import traceback
import warnings
from collections.abc import Callable
from typing import Annotated, Any

import typer

from fairad import FairadError
from fairad.runtime.process_setup import check_platform, configure_process, has_gpu_driver
from fairad_cli.commands import inspection, production, studies, warehouse
from fairad_cli.help import EXAMPLES, FairadCommand, FairadGroup

_GC_THRESHOLD = 100_000
"""Far above the default: a short command spends most of its time on imports, which create no garbage."""
_GPU_COMPILER_MODULE = "triton"
"""At exit, it reports each of its objects that has not been garbage-collected as a leak."""

_COMMANDS_BY_PANEL: dict[str, dict[str, Callable[..., None]]] = {
    "Models in production": {
        "fit": production.fit,
        "test": production.test,
        "diff": production.diff,
        "stress": production.stress,
        "export": production.export,
        "predict": production.predict,
        "models": production.models,
        "update": production.update,
    },
    "Benchmarks": {
        "demo": inspection.demo,
        "scan": inspection.scan,
        "run": inspection.run,
        "audit": inspection.audit,
        "download": inspection.download,
    },
    "Results": {
        "validate": warehouse.validate,
        "compare": warehouse.compare,
        "report": warehouse.report,
        "sql": warehouse.sql,
        "bundle": warehouse.bundle,
        "review": warehouse.review,
        "retire": warehouse.retire,
        "merge": warehouse.merge,
        "prune": warehouse.prune,
    },
    "Other studies": {"class-split": studies.class_split, "classify": studies.classify},
    "External models": {"split": inspection.split, "import": inspection.import_maps},
}


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"fairad {version('fairad')}")
        raise typer.Exit


def _define_global_options(
    version: Annotated[bool, typer.Option("--version", help="Print the version.", callback=_print_version)] = False,
    debug: Annotated[bool, typer.Option("--debug", help="Show tracebacks. Allowed at any position.")] = False,
) -> None:
    """`--debug` is listed only for the help: `main` removes it from the arguments."""


def _create_app() -> typer.Typer:
    app = typer.Typer(
        help="The referee for visual anomaly detection. Try `fairad demo`.",
        cls=FairadGroup,
        callback=_define_global_options,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for panel, commands in _COMMANDS_BY_PANEL.items():
        for name, command in commands.items():
            app.command(name, cls=FairadCommand, epilog=f"Example: {EXAMPLES[name]}", rich_help_panel=panel)(command)
    return app


app = _create_app()


def main() -> None:
    _ignore_broken_stdout_pipe()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    gc.set_threshold(_GC_THRESHOLD)
    warnings.showwarning = _print_warning
    if "--debug" in sys.argv:
        os.environ["FAIRAD_DEBUG"] = "1"
    try:
        check_platform()
        configure_process()
        if not has_gpu_driver():
            _block_gpu_compiler_import()
        app([argument for argument in sys.argv[1:] if argument != "--debug"], prog_name="fairad")
    except Exception as error:
        _print_exception(error)
        sys.exit(error.exit_status if isinstance(error, FairadError) else 1)
    finally:
        if not sys.modules.get(_GPU_COMPILER_MODULE):
            gc.freeze()  # skips the garbage collection of all imported modules at exit


def _block_gpu_compiler_import() -> None:
    """torch imports it if it can, although it is of no use without a GPU."""
    sys.modules.setdefault(_GPU_COMPILER_MODULE, None)  # type: ignore[arg-type]
    logging.getLogger("torch.utils.flop_counter").setLevel(logging.ERROR)  # it logs that the import failed


class _BrokenPipeTolerantFile(io.FileIO):
    def write(self, content: Any) -> int:
        try:
            return super().write(content)
        except BrokenPipeError:
            return len(content)


def _ignore_broken_stdout_pipe() -> None:
    """A reader that exits early, such as `head`, must neither abort the command nor change its exit status."""
    if sys.stdout and not sys.stdout.isatty():
        buffer = io.BufferedWriter(_BrokenPipeTolerantFile(sys.stdout.fileno(), "w", closefd=False))
        sys.stdout = io.TextIOWrapper(buffer, sys.stdout.encoding, sys.stdout.errors, line_buffering=True)


def _print_warning(message: Warning | str, *_args: object, **_kwargs: object) -> None:
    """Replace `warnings.showwarning`, which adds a source location and a line of code."""
    from fairad_cli.output.terminal import print_warning

    print_warning(str(message))


def _print_exception(error: Exception) -> None:
    from fairad_cli.output.terminal import print_error

    if os.environ.get("FAIRAD_DEBUG"):
        traceback.print_exception(error)
    if isinstance(error, FairadError | OSError):
        print_error(str(error))
    else:
        print_error(f"{type(error).__name__}: {error}\nThis is a bug in fairad. Pass --debug for a traceback.")
