"""Result tables for papers: each model's metric values with their uncertainty, by category and on average."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import batched

import numpy as np
import pyarrow as pa

from fairad.comparison.chance import ChanceLevels, is_above_chance, load_chance_levels
from fairad.comparison.display_names import DisplayNames, Renames
from fairad.comparison.formatting import describe_seeds, format_count_range, format_validation_notes
from fairad.comparison.ranking import (
    LeaderboardRow,
    PairwiseComparison,
    build_leaderboard,
    compare_all_pairs,
    compare_pairs_by_category,
    get_metric_sign,
)
from fairad.comparison.run_records import EvaluatedRun, RunsByCategory
from fairad.comparison.run_selection import select_comparable_runs
from fairad.runtime.arguments import validate_choices
from fairad_schemas.errors import join_with_and
from fairad_schemas.metric_names import ORACLE_METRIC_NAMES
from fairad_schemas.protocols import get_evaluated_split, is_on_validation
from fairad_warehouse import tabular
from fairad_warehouse.catalog import Catalog


@dataclass(frozen=True)
class _Markup:
    escape: Callable[[str], str] = str
    highlight_template: str = "{}*"
    highlight_name: str = "An asterisk"
    uncertainty_template: str = "{}"
    dagger: str = "†"
    digit_padding: str = ""
    missing_text: str = "-"

    def escape_name(self, name: str) -> str:
        return self.escape(tabular.format_cell(name))


_MARKUP_BY_FORMAT = {
    "latex": _Markup(
        tabular.escape_latex,
        r"\textbf{{{}}}",
        "Bold",
        r"\,{{\scriptsize {}}}",
        r"\rlap{\textsuperscript{\dag}}",
        digit_padding=r"\phantom{0}",
    ),
    "markdown": _Markup(tabular.escape_markdown, "**{}**", "Bold"),
    "csv": _Markup(missing_text="n/a"),  # a leading "-" would be escaped as a formula
    "table": _Markup(),
}
_CAPTION_BY_UNCERTAINTY = {
    "interval": ", with 95% intervals",
    "sd": ", ± the sample standard deviation where there are several",
    "none": "",
}
_MEAN_ROW_LABEL = "Mean"
_MAX_LATEX_ROW_COUNT = 32  # a float cannot span pages


@dataclass(frozen=True)
class MetricCell:
    """A metric's mean over seeds.

    Attributes:
        value: The mean, from 0 to 1.
        is_best: Whether it is better than chance, and not significantly worse than the best such model.
        is_at_chance: Whether it is not significantly better than chance. Both flags are False for an oracle.
        interval: The 95% interval of the leaderboard, or None for an oracle.
        seed_sd: The sample standard deviation over seeds, or None for one seed.
        seed_count: The number of seeds; in the mean row, the minimum over the categories.
    """

    value: float
    is_best: bool
    is_at_chance: bool = False
    interval: tuple[float, float] | None = None
    seed_sd: float | None = None
    seed_count: int = 1


@dataclass(frozen=True)
class PaperTable:
    """The results of one protocol, as a table for a paper.

    Attributes:
        protocol: The protocol name.
        metrics: The metrics, in order.
        metric_cells: The values by category, model and metric, under their original names. The category of the mean
            row is None.
        attested_models: The models that were fitted and scored outside fairad.
        names: The names and the order that `rename` gave.
        validation_notes: Sentences on whether the results are on validation, or what was tried there before.
    """

    protocol: str
    metrics: list[str] = field(default_factory=list)
    metric_cells: dict[tuple[str | None, str, str], MetricCell] = field(default_factory=dict)
    attested_models: set[str] = field(default_factory=set)
    names: DisplayNames = field(default_factory=DisplayNames)
    validation_notes: list[str] = field(default_factory=list)

    def text(self, output_format: str, *, uncertainty: str = "interval", columns: str = "metrics") -> str:
        """Render the table.

        Args:
            output_format: `latex`, which needs the booktabs package, `markdown` or `csv`.
            uncertainty: What follows each value: `interval`, `sd` (over seeds) or `none`.
            columns: `metrics` for a row per category and model, or `models` for a row per category.

        Returns:
            The table, with its caption unless the format is `csv`.

        Raises:
            InputError: If an argument is none of these values.
        """
        cells = self.format_cells(output_format, uncertainty=uncertainty, columns=columns)
        caption = self.format_caption(output_format, uncertainty=uncertainty, columns=columns)
        if output_format == "latex":
            row_categories = [category for category, _ in self._list_rows()] if columns == "metrics" else None
            return self._format_latex(cells, caption, row_categories)
        if output_format == "markdown":
            return f"{tabular.format_markdown_table(cells, escape=str)}\n{caption}\n"
        return tabular.format_csv(cells)

    def format_cells(
        self, output_format: str = "csv", *, uncertainty: str = "interval", columns: str = "metrics"
    ) -> pa.Table:
        """Return the values in percent, escaped and highlighted for `output_format`. See `text` for the arguments."""
        markup = _get_markup(output_format, uncertainty, columns)
        width = max(len(_format_percentage(cell.value)) for cell in self.metric_cells.values())
        # CSV has no caption to say so.
        category_header = "Category (validation)" if is_on_validation(self.protocol) else "Category"

        def format_values(category: str | None, model: str) -> list[str]:
            return [_format_metric_cell(cell, markup, uncertainty, width) for cell in self._get_cells(category, model)]

        if columns == "metrics":
            header = [category_header, "Model", "Seeds", *map(self.names.get_metric_name, self.metrics)]
            rows = [
                [
                    markup.escape_name(self._get_category_name(category)),
                    markup.escape_name(self._get_model_name(model)),
                    format_count_range([cell.seed_count for cell in self._get_cells(category, model) if cell]),
                    *format_values(category, model),
                ]
                for category, model in self._list_rows()
            ]
        else:
            header = [category_header, *map(self._get_model_name, self._list_models())]
            rows = [
                [markup.escape_name(self._get_category_name(category))]
                + [" / ".join(format_values(category, model)) for model in self._list_models()]
                for category in self._list_categories()
            ]
        return pa.table(list(map(list, zip(*rows, strict=True))), names=list(map(markup.escape_name, header)))

    def format_caption(
        self, output_format: str = "csv", *, uncertainty: str = "interval", columns: str = "metrics"
    ) -> str:
        """Return the caption, escaped for `output_format`. See `text` for the arguments."""
        markup = _get_markup(output_format, uncertainty, columns)
        metric_names = [self.names.get_metric_name(metric) for metric in self.metrics]
        subject = "Results" if columns == "metrics" else f"Results ({' / '.join(metric_names)})"
        cells = list(self.metric_cells.values())
        method = describe_seeds([cell.seed_count for cell in cells]) + _CAPTION_BY_UNCERTAINTY[uncertainty]
        sentences = [f"{subject} in percent, under protocol {self.protocol}: {method}.", *self.validation_notes]
        if lower_names := [self.names.get_metric_name(name) for name in self.metrics if get_metric_sign(name) < 0]:
            sentences.append(f"For {join_with_and(lower_names)}, lower is better.")
        if any(cell.is_best for cell in cells):
            sentences.append(
                f"{markup.highlight_name} marks every model above chance that a paired test cannot tell from the best "
                "(95%, with Holm's correction over all pairs and categories)."
            )
        if any(cell.is_at_chance for cell in cells):
            f1_note = ", which for F1 is flagging everything" if any("f1" in name for name in self.metrics) else ""
            sentences.append(f"A dagger marks a result that is not significantly better than chance{f1_note}.")
        if any(metric in ORACLE_METRIC_NAMES for metric in self.metrics):
            split = get_evaluated_split(self.protocol)
            sentences.append(f"An oracle takes its threshold from the {split} set, and is never marked.")
        return markup.escape(" ".join(sentences))

    def _list_categories(self) -> list[str | None]:
        categories = {category for category, _, _ in self.metric_cells}
        mean_rows = [None] if None in categories else []
        return [*self.names.sort_names(category for category in categories if category is not None), *mean_rows]

    def _list_models(self) -> list[str]:
        return self.names.sort_names(model for _, model, _ in self.metric_cells)

    def _list_rows(self) -> list[tuple[str | None, str]]:
        rows = [(category, model) for category in self._list_categories() for model in self._list_models()]
        return [row for row in rows if any(self._get_cells(*row))]

    def _get_cells(self, category: str | None, model: str) -> list[MetricCell | None]:
        return [self.metric_cells.get((category, model, metric)) for metric in self.metrics]

    def _get_category_name(self, category: str | None) -> str:
        return _MEAN_ROW_LABEL if category is None else self.names.get_name(category)

    def _get_model_name(self, model: str) -> str:
        return self.names.get_model_name(model, is_attested=model in self.attested_models)

    def _format_latex(self, cells: pa.Table, caption: str, row_categories: list[str | None] | None) -> str:
        """`row_categories` has the category of each row, or is None if each category has one row."""
        blocks: dict[str | None, list[str]] = {}
        rows = zip(*(column.to_pylist() for column in cells), strict=True)
        for category, (label, *values) in zip(row_categories or self._list_categories(), rows, strict=True):
            lines = blocks.setdefault(category, [])
            lines.append(_format_latex_row(["" if lines else label, *values]))
        block_size = max(map(len, blocks.values()))
        alignment = ("llc" if row_categories else "").ljust(cells.num_columns, "l")
        floats = []
        for page in batched(blocks.items(), max(_MAX_LATEX_ROW_COUNT // block_size, 1), strict=False):
            lines = [r"\begin{table*}", r"\centering\small\setlength{\tabcolsep}{5pt}", rf"\caption{{{caption}}}"]
            lines += [r"\medskip", rf"\begin{{tabular}}{{{alignment}}}", r"\toprule"]
            lines.append(_format_latex_row(cells.column_names))
            for index, (category, block_lines) in enumerate(page):
                if index == 0 or category is None:
                    lines.append(r"\midrule")
                elif block_size > 1:
                    lines.append(r"\addlinespace")
                lines += block_lines
            floats.append("\n".join([*lines, r"\bottomrule", r"\end{tabular}", r"\end{table*}", ""]))
            caption = "The previous table, continued."
        return "\n".join(floats)


def build_paper_tables(
    catalog: Catalog, metrics: Sequence[str], run_ids: Sequence[str], categories: Sequence[str], renames: Renames = ()
) -> tuple[list[PaperTable], list[str]]:
    """Return one table per protocol, with the `metrics` that it has, and the first metric's exclusion messages."""
    selections = [select_comparable_runs(catalog, metric, run_ids, categories, min_model_count=1) for metric in metrics]
    names = DisplayNames.from_renames(renames, catalog, selections)
    tables: dict[str, PaperTable] = {}
    for metric, selection in zip(metrics, selections, strict=True):
        chance_levels = {} if metric in ORACLE_METRIC_NAMES else load_chance_levels(catalog, metric)
        for protocol, runs in selection.runs_by_protocol.items():
            notes = format_validation_notes(protocol, runs)
            table = tables.setdefault(protocol, PaperTable(protocol, names=names, validation_notes=notes))
            _add_metric(table, metric, runs, chance_levels)
    return list(tables.values()), [*map(str, selections[0].exclusions), *selections[0].version_notes]


def _add_metric(table: PaperTable, metric: str, runs: RunsByCategory, chance_levels: ChanceLevels) -> None:
    table.metrics.append(metric)
    is_oracle = metric in ORACLE_METRIC_NAMES
    leaderboard = build_leaderboard(table.protocol, runs, metric)
    cells_by_row: dict[str | None, dict[str, MetricCell]] = {}
    for row in leaderboard:
        category = row.category if row.category in runs else None
        seed_groups = [runs[name][row.model] for name in runs if category in (name, None)]
        cell = MetricCell(row.mean, is_best=False, seed_sd=_compute_seed_sd(seed_groups), seed_count=row.seeds)
        if not is_oracle:
            levels = [np.mean([chance_levels[run.run_id] for run in group]) for group in seed_groups]
            is_at_chance = not _is_better_than_chance(row, metric, float(np.mean(levels)), len(leaderboard))
            cell = replace(cell, is_at_chance=is_at_chance, interval=(row.ci_low, row.ci_high))
        cells_by_row.setdefault(category, {})[row.model] = cell
        if row.fitting == "attested":
            table.attested_models.add(row.model)

    # The best model is selected from the results, so the correction covers all pairs, not only those with it.
    category_pairs = [] if is_oracle else compare_pairs_by_category(table.protocol, runs, metric)
    for category, cells in cells_by_row.items():
        if is_oracle or len(cells) < 2:
            best_models = set()
        elif category is None:
            best_models = _find_best_models(cells, compare_all_pairs(table.protocol, runs, metric), metric)
        else:
            pairs = [pair for pair in category_pairs if pair.category_names == (category,)]
            best_models = _find_best_models(cells, pairs, metric)
        for model, cell in cells.items():
            table.metric_cells[category, model, metric] = replace(cell, is_best=model in best_models)


def _compute_seed_sd(seed_groups: list[list[EvaluatedRun]]) -> float | None:
    """Return the standard deviation of each seed's mean over the categories, if all have the same several seeds."""
    sorted_groups = [sorted(group, key=lambda run: run.seed) for group in seed_groups]
    if len({tuple(run.seed for run in group) for group in sorted_groups}) > 1 or len(sorted_groups[0]) < 2:
        return None
    return float(np.mean([[run.value for run in group] for group in sorted_groups], axis=0).std(ddof=1))


def _is_better_than_chance(row: LeaderboardRow, metric: str, chance_level: float, claim_count: int) -> bool:
    if get_metric_sign(metric) < 0:
        return is_above_chance(1 - row.mean, 1 - row.ci_high, 1 - chance_level, claim_count)
    return is_above_chance(row.mean, row.ci_low, chance_level, claim_count)


def _find_best_models(cells: dict[str, MetricCell], pairs: list[PairwiseComparison], metric: str) -> set[str]:
    models = [model for model, cell in cells.items() if not cell.is_at_chance]
    best_model = max(models, key=lambda model: get_metric_sign(metric) * cells[model].value, default=None)
    return set(models) - {pair.behind for pair in pairs if pair.decided and pair.ahead == best_model}


def _get_markup(output_format: str, uncertainty: str, columns: str) -> _Markup:
    validate_choices(output_format, list(_MARKUP_BY_FORMAT), "--format")
    validate_choices(uncertainty, list(_CAPTION_BY_UNCERTAINTY), "--uncertainty")
    validate_choices(columns, ["metrics", "models"], "--columns")
    return _MARKUP_BY_FORMAT[output_format]


def _format_percentage(value: float) -> str:
    return f"{100 * value:.1f}"


def _format_metric_cell(cell: MetricCell | None, markup: _Markup, uncertainty: str, width: int) -> str:
    """Pad the value to `width` characters where the format can, so that the decimal points align."""
    if cell is None:
        return markup.missing_text
    text = _format_percentage(cell.value)
    padding = markup.digit_padding * (width - len(text))
    if cell.is_best:
        text = markup.highlight_template.format(text)
    if cell.is_at_chance:
        text += markup.dagger
    text = padding + text
    suffix = ""
    if uncertainty == "interval" and cell.interval:
        limits = tabular.format_limits(100 * cell.interval[0], 100 * cell.interval[1], digits=1)
        suffix = f"[{', '.join(limits)}]" if limits else ""
    elif uncertainty == "sd" and cell.seed_sd is not None:
        suffix = f"± {_format_percentage(cell.seed_sd)}"
    return f"{text} {markup.uncertainty_template.format(markup.escape(suffix))}" if suffix else text


def _format_latex_row(cells: Sequence[str]) -> str:
    return " & ".join(cell.replace("\n", " ") for cell in cells) + r" \\"
