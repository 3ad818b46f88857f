"""The names and the order that `--rename` gives to the models, categories and metrics of tables and figures."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from fairad.comparison.formatting import format_model_name
from fairad.comparison.run_selection import ComparableRuns
from fairad.runtime.arguments import ensure_list
from fairad_schemas.errors import InputError, format_suggestion, format_truncated_list
from fairad_schemas.metric_names import ALL_METRIC_NAMES, ORACLE_METRIC_NAMES
from fairad_warehouse.catalog import Catalog

type Renames = Mapping[str, str] | Sequence[str] | str
"""New names by old name, or strings of the form `OLD=NEW`."""


@dataclass(frozen=True)
class DisplayNames:
    """The labels "(attested)" and "(oracle)" qualify a result, so renaming does not remove them."""

    new_name_by_old_name: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def from_renames(cls, renames: Renames, catalog: Catalog, selections: Iterable[ComparableRuns]) -> Self:
        """Accept the names of all runs, so that one list of renames serves any selection of them."""
        if not renames:
            return cls()
        rows = catalog.query_rows("SELECT category, model FROM run_summaries UNION SELECT category, model FROM judged")
        categories = {row["category"] for row in rows if row["category"]}
        models = {row["model"] for row in rows if row["model"]}
        for selection in selections:  # its labels also distinguish versions
            for runs in selection.runs_by_protocol.values():
                categories.update(runs)
                models.update(*runs.values())
        return cls.parse_renames(renames, [models, categories, ALL_METRIC_NAMES])

    @classmethod
    def parse_renames(cls, renames: Renames, namespaces: Sequence[Collection[str]]) -> Self:
        """Raise `InputError` unless each old name is in a namespace, and the names within each stay distinct."""
        known_names = {name for namespace in namespaces for name in namespace}
        if isinstance(renames, Mapping):
            pairs = list(renames.items())
        else:
            pairs = [_split_rename(text, known_names) for text in ensure_list(renames)]
        new_names: dict[str, str] = {}
        for given_name, new_name in pairs:
            old_name = _resolve_name(given_name, known_names)
            if not isinstance(new_name, str) or not new_name.strip() or not new_name.isprintable():
                raise InputError(f"--rename: the new name of '{old_name}' must be printable text, got {new_name!r}.")
            if new_names.setdefault(old_name, new_name) != new_name:
                raise InputError(f"--rename: '{old_name}' has two new names, '{new_names[old_name]}' and '{new_name}'.")
        names = cls(new_names)
        for namespace in namespaces:
            names._validate_distinct(namespace)
        return names

    def get_name(self, name: str) -> str:
        return self.new_name_by_old_name.get(name, name)

    def get_model_name(self, model: str, is_attested: bool) -> str:
        return format_model_name(self.get_name(model), is_attested)

    def get_metric_name(self, metric: str) -> str:
        name = self.new_name_by_old_name.get(metric, ALL_METRIC_NAMES[metric])
        return f"{name} (oracle)" if metric in ORACLE_METRIC_NAMES and "(oracle)" not in name else name

    def sort_names(self, names: Iterable[str]) -> list[str]:
        """Return the distinct names: the renamed ones in the order of their renames, and then the others, sorted."""
        remaining_names = set(names)
        renamed = [name for name in self.new_name_by_old_name if name in remaining_names]
        return renamed + sorted(remaining_names.difference(renamed))

    def _validate_distinct(self, names: Collection[str]) -> None:
        old_names: dict[str, str] = {}
        for name in sorted(names):
            other_name = old_names.setdefault(self.get_name(name), name)
            if other_name != name:
                raise InputError(f"--rename: '{other_name}' and '{name}' would both be named '{self.get_name(name)}'.")


def _resolve_name(name: str, known_names: Collection[str]) -> str:
    """A detector's name without settings refers to its only variant, such as `patchcore[input_size=64]`."""
    if name in known_names:
        return name
    variants = sorted(known_name for known_name in known_names if known_name.startswith(f"{name}["))
    if len(variants) > 1:
        raise InputError(f"--rename: '{name}' has several settings. Name one of {format_truncated_list(variants)}.")
    if not variants:
        suggestion = format_suggestion(name, known_names)
        raise InputError(f"--rename: no model, category or metric is named '{name}'. {suggestion}")
    return variants[0]


def _split_rename(text: str, known_names: Collection[str]) -> tuple[str, str]:
    """Split after the longest known name, since either name may contain `=`, as in `patchcore[input_size=64]`."""
    if "=" not in text or text in known_names:
        raise InputError(f"--rename must have the form OLD=NEW, got '{text}'.")
    matches = [name for name in known_names if text.startswith(f"{name}=")]
    old_name = max(matches, key=len, default=text.rpartition("=")[0])
    return old_name, text[len(old_name) + 1 :]
