"""Choose the name of each model of `fairad fit`, and register its run as the next version."""

from collections.abc import Callable, Sequence

from fairad.data.directory_names import parse_directory_name
from fairad.data.manifest import Category, normalize_unicode
from fairad.runtime.results import Outcome, log_outcome
from fairad_schemas.errors import InputError
from fairad_schemas.model_names import derive_model_name
from fairad_warehouse.model_registry import (
    RunAlreadyRegisteredError,
    list_reserved_run_ids,
    register_version,
    require_available_name,
)
from fairad_warehouse.store import Warehouse


def choose_model_names(categories: Sequence[Category], name: str | None, warehouse: Warehouse) -> dict[str, str]:
    """Return a distinct model name for each category, by the category's name."""
    model_names: dict[str, str] = {}
    for category in categories:
        model_name = get_default_name(category)
        if name:
            model_name = derive_model_name(f"{name}-{model_name}") if len(categories) > 1 else name
        for other_category, other_name in model_names.items():
            if other_name.casefold() == model_name.casefold():
                raise InputError(
                    f"The categories {other_category} and {category.name} would both be named {model_name}. "
                    "Fit each on its own, with --category and --name."
                )
        model_names[category.name] = require_available_name(warehouse, model_name)
    return model_names


def get_default_name(category: Category) -> str:
    """Return the category's name, or, if that is as generic as `good` or `test`, the nearest specific directory's."""
    candidates = (category.name, *(normalize_unicode(part) for part in reversed(category.directory.parts[1:])))
    return derive_model_name(next((name for name in candidates if not _is_generic_name(name)), category.name))


def fit_next_version(warehouse: Warehouse, name: str, execute_fit: Callable[[frozenset[str]], Outcome]) -> Outcome:
    """Call `execute_fit` with the reserved run ids, and log and register its run. A failed run gets no version."""
    reserved_run_ids = list_reserved_run_ids(warehouse, name)
    while (outcome := log_outcome(warehouse, execute_fit(reserved_run_ids))).published:
        try:
            register_version(warehouse, name, warehouse.find_run(outcome.run_id))
            break
        except RunAlreadyRegisteredError:  # by a concurrent command; the next attempt reuses the fit
            reserved_run_ids |= {outcome.run_id}
    return outcome


def _is_generic_name(name: str) -> bool:
    parsed_name = parse_directory_name(name)
    return parsed_name.is_label_only or parsed_name.is_generic_container or parsed_name.label == "good"
