"""Distinguish the models that share a label, such as a detector before and after an edit."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from fairad.provenance.user_code import omit_bytecode_entries
from fairad_schemas.digests import compute_short_digest
from fairad_warehouse.catalog import Catalog

# A run of format 1, or a test of an export, has no separate fit identity.
_IDENTITIES_QUERY = """
SELECT run_id, coalesce(fit.identity, run.identity) AS identity, fitting
FROM published AS run
JOIN inspection_runs USING (run_id)
LEFT JOIN tested_models USING (run_id)
LEFT JOIN fit_identities AS fit ON fit.fit_id = coalesce(run.fit_id, tested_fit_id)
WHERE run_id IN (SELECT unnest($1::VARCHAR[]))
"""
_VERSION_LENGTH = 8
_NON_MODEL_KEYS = ("device", "folds", "fold_source", "metric_code", "run_source")
"""The keys of `implementation` that describe the hardware, the split or the evaluation."""


@dataclass(frozen=True)
class ModelVersion:
    """A fit's identity without its images, seed and device. It is empty for an imported model."""

    components: dict[str, Any]
    """By a name for messages."""
    opened_files: dict[str, str]

    @classmethod
    def from_identity(cls, identity: Mapping[str, Any]) -> Self:
        libraries = {key: value for key, value in identity["implementation"].items() if key not in _NON_MODEL_KEYS}
        components = {
            "class": identity.get("detector"),
            "code": [omit_bytecode_entries(identity.get("code", {})), libraries.pop("source", None)],
            "settings": identity["settings"],
            "named files": identity.get("named_files", {}),
            "fairad's code": libraries.pop("fit_source", None),
        }
        return cls(components | libraries, identity.get("opened_files", {}))

    def list_differences(self, other: ModelVersion) -> list[str]:
        """A file that only one of two fits opened is no difference, since each seed may have its own checkpoint."""
        names = [
            name
            for name in self.components | other.components
            if self.components.get(name) != other.components.get(name)
        ]
        common_files = sorted(self.opened_files.keys() & other.opened_files.keys())
        if any(self.opened_files[name] != other.opened_files[name] for name in common_files):
            names.append("opened files")
        return names

    def format_label(self, model_label: str) -> str:
        """Return `model_label` with this version as its last setting."""
        digest = compute_short_digest([self.components, self.opened_files])[:_VERSION_LENGTH]
        prefix = f"{model_label[:-1]}," if model_label.endswith("]") else f"{model_label}["
        return f"{prefix}version={digest}]"


def load_model_versions(catalog: Catalog, run_ids: list[str]) -> dict[str, ModelVersion]:
    """Return the version of the model of each readable inspection or calibration run in `run_ids`."""
    if not run_ids:
        return {}
    return {
        row["run_id"]: ModelVersion({}, {})
        if row["fitting"] == "attested"
        else ModelVersion.from_identity(json.loads(row["identity"]))
        for row in catalog.query_rows(_IDENTITIES_QUERY, run_ids)
    }


def select_runs_of_same_version(catalog: Catalog, reference_run_id: str, run_ids: list[str]) -> list[str]:
    """Return those of `run_ids` that the model version of `reference_run_id` made."""
    candidate_ids = [reference_run_id, *run_ids]
    _, matching_ids = group_runs_by_version(candidate_ids, load_model_versions(catalog, candidate_ids))[0]
    return matching_ids[1:]


def group_runs_by_version(
    run_ids: Iterable[str], versions: Mapping[str, ModelVersion]
) -> list[tuple[ModelVersion, list[str]]]:
    """Partition `run_ids` so that no two runs of a group differ. The first group contains the first run."""
    groups: list[tuple[ModelVersion, list[str]]] = []
    for run_id in run_ids:
        version = versions[run_id]
        for index, (group_version, group_run_ids) in enumerate(groups):
            if not group_version.list_differences(version):
                merged_version = replace(version, opened_files=group_version.opened_files | version.opened_files)
                groups[index] = (merged_version, [*group_run_ids, run_id])
                break
        else:
            groups.append((version, [run_id]))
    return groups
