"""Formatting of comparison results as sentences that claim no more than was measured."""

import json
from collections import defaultdict

from fairad.comparison.ranking import PairwiseComparison, compare_pairs_by_category
from fairad.comparison.run_records import EvaluatedRun, FailedRun, RunsByCategory
from fairad.detectors.anomalib_budgets import compute_published_budget_fraction
from fairad.validation.validation_trials import ON_VALIDATION_NOTE, describe_validation_trials
from fairad_schemas.errors import join_with_and, pluralize_count
from fairad_schemas.metric_names import ALL_METRIC_NAMES
from fairad_schemas.protocols import get_evaluated_split, is_on_validation
from fairad_warehouse.migrations import add_implicit_settings

_MAX_LISTED_CATEGORY_COUNT = 3


def format_protocol_conclusion(
    protocol: str, runs: RunsByCategory, pairs: list[PairwiseComparison], metric: str
) -> str:
    """Return one conclusion per set of categories that two models share, largest set first, and then the caveats."""
    split = get_evaluated_split(protocol)
    pairs_by_categories = defaultdict(list)
    for pair in sorted(pairs, key=lambda pair: -pair.categories):
        pairs_by_categories[pair.category_names].append(pair)
    single_category_pairs = compare_pairs_by_category(protocol, runs, metric) if len(runs) > 1 else []
    sentences = []
    for categories, category_pairs in pairs_by_categories.items():
        if len(categories) <= _MAX_LISTED_CATEGORY_COUNT:
            scope = ", ".join(categories)
        else:
            scope = f"{len(categories)} categories"
        metric_name = ALL_METRIC_NAMES[metric] if len(categories) == 1 else f"mean {ALL_METRIC_NAMES[metric]}"
        sentences.append(format_conclusion(category_pairs, metric_name, f"{scope} ({protocol})", split))
        if len(categories) > 1:
            sentences += _format_category_exceptions(category_pairs, single_category_pairs)
    seed_groups = [seed_runs for runs_by_model in runs.values() for seed_runs in runs_by_model.values()]
    sentences += _format_training_budget_notes(runs, pairs)
    sentences += format_few_shot_notes(seed_groups)
    sentences.append(_format_trial_counts(runs, split))
    return " ".join(sentences)


def format_conclusion(pairs: list[PairwiseComparison], metric_name: str, scope: str, split: str = "test") -> str:
    """Compare the model that is ahead in most `pairs` with each of the others."""
    leader = _find_leader(pairs)
    worse_models = [pair.behind for pair in pairs if pair.decided and pair.ahead == leader]
    better_models = [pair.ahead for pair in pairs if pair.decided and pair.behind == leader]
    tied_models = [
        pair.behind if pair.ahead == leader else pair.ahead
        for pair in pairs
        if not pair.decided and leader in (pair.ahead, pair.behind)
    ]
    clauses = []
    if worse_models:
        clauses.append(f"{leader} is better than {join_with_and(worse_models)}")
    if better_models:
        clauses.append(f"{leader} is worse than {join_with_and(better_models)}")
    if tied_models:
        clauses.append(f"this {split} set cannot tell {leader} from {join_with_and(tied_models)}")
    return f"By {metric_name} on {scope}, {'; '.join(clauses)}."


def format_validation_notes(protocol: str, runs: RunsByCategory) -> list[str]:
    """Say that `runs` are on validation, or else how many settings were tried there before these tests."""
    if is_on_validation(protocol):
        return [ON_VALIDATION_NOTE]
    seed_groups = [seed_runs for runs_by_model in runs.values() for seed_runs in runs_by_model.values()]
    return describe_validation_trials([vars(run) for seed_runs in seed_groups for run in seed_runs])


def format_few_shot_notes(seed_groups: list[list[EvaluatedRun]]) -> list[str]:
    """Return the caveats of few-shot results. Each element of `seed_groups` holds one model's runs."""
    few_shot_groups = [seed_runs for seed_runs in seed_groups if seed_runs[0].shots]
    if not few_shot_groups:
        return []
    min_validation_count = min(seed_runs[0].val_normal for seed_runs in few_shot_groups)
    notes = [f"The threshold used at least {min_validation_count} good images beyond the shots."]
    if any(len(seed_runs) == 1 for seed_runs in few_shot_groups):
        notes.append("One seed is one draw of the shots, so the intervals lack their spread: repeat --seed.")
    return notes


def format_failed_runs(failures: list[FailedRun]) -> str:
    labels = list(dict.fromkeys(f"{failure.model} on {failure.category}" for failure in failures))
    verb = "is" if len(labels) == 1 else "are"
    return f"{join_with_and(labels)} failed, and {verb} not ranked."


def format_model_name(model: str, is_attested: bool) -> str:
    return f"{model} (attested)" if is_attested else model


def format_count_range(counts: list[int]) -> str:
    return str(min(counts)) if min(counts) == max(counts) else f"{min(counts)} to {max(counts)}"


def describe_seeds(seed_counts: list[int]) -> str:
    return "one seed" if max(seed_counts) == 1 else f"means over {format_count_range(seed_counts)} seeds"


def _find_leader(pairs: list[PairwiseComparison]) -> str:
    ahead_models = [pair.ahead for pair in pairs]
    return max(sorted(set(ahead_models)), key=ahead_models.count)


def _format_category_exceptions(
    mean_pairs: list[PairwiseComparison], single_category_pairs: list[PairwiseComparison]
) -> list[str]:
    """Return the leader's significant differences on single categories that the test of the mean does not show."""
    leader = _find_leader(mean_pairs)
    unreported_orders = set()
    for pair in mean_pairs:
        if leader in (pair.ahead, pair.behind):
            unreported_orders.add((pair.behind, pair.ahead))
            if not pair.decided:
                unreported_orders.add((pair.ahead, pair.behind))
    categories_by_order: dict[tuple[str, str], list[str]] = defaultdict(list)
    for pair in single_category_pairs:
        if pair.decided and (pair.ahead, pair.behind) in unreported_orders:
            categories_by_order[pair.ahead, pair.behind] += pair.category_names
    return [
        f"On {join_with_and(categories)}, however, {ahead} is better than {behind}."
        for (ahead, behind), categories in categories_by_order.items()
    ]


def _format_training_budget_notes(runs: RunsByCategory, pairs: list[PairwiseComparison]) -> list[str]:
    """Return a note for each model that is behind and was trained for less than its published budget."""
    notes = []
    for model in sorted({pair.behind for pair in pairs}):
        first_runs = [runs_by_model[model][0] for runs_by_model in runs.values() if model in runs_by_model]
        fraction = min(map(_compute_budget_fraction, first_runs))
        if fraction < 1:
            notes.append(f"{model} is behind after only {min(100 * fraction, 99):.2g}% of its published training.")
    return notes


def _compute_budget_fraction(run: EvaluatedRun) -> float:
    if not run.train_normal:  # a stored model tested on new data
        return 1
    settings = add_implicit_settings(run.model, json.loads(run.settings), run.format_version)
    return compute_published_budget_fraction(run.model, settings, run.train_normal)


def _format_trial_counts(runs: RunsByCategory, split: str) -> str:
    """Report how often each test set was used, since more trials make a chance lead more likely."""
    categories_by_counts = defaultdict(list)
    for category, runs_by_model in runs.items():
        run = next(iter(runs_by_model.values()))[0]
        counts = (
            f"{pluralize_count(run.models_tried, 'model')} in {pluralize_count(run.settings_tried, 'setting')} "
            f"and {pluralize_count(run.runs_tried, 'run')}"
        )
        categories_by_counts[counts].append(category)
    if len(categories_by_counts) == 1:
        subject = f"This {split} set has" if len(runs) == 1 else f"Each {split} set has"
        description = next(iter(categories_by_counts))
    else:
        subject = f"The {split} sets have"
        description = "; ".join(
            f"{counts} ({', '.join(categories)})" for counts, categories in categories_by_counts.items()
        )
    return f"{subject} met {description}, retired and replaced ones included."
