"""Random sequences of `fit`, `test`, `retire` and `export`, checked against a plain record of what was done."""

import os
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule, run_state_machine_as_test

import fairad
from evidence_datasets import MAX_FPR, generate_evidence_datasets
from toy_detectors import MeanImage

pytestmark = pytest.mark.filterwarnings("ignore::fairad.FairadWarning")

TARGET_FPRS = st.sampled_from([0.1, 0.2])
# Unlike small integers, these do not favor the first model or name.
INDICES = st.integers(0, 2**30).map(lambda value: hash((value, 1)))
EXAMPLE_COUNT = int(os.environ.get("FAIRAD_LIFECYCLE_EXAMPLES", "2"))
SETTINGS = settings(max_examples=EXAMPLE_COUNT, stateful_step_count=EXAMPLE_COUNT + 3, phases=[Phase.generate])


@dataclass
class Model:
    """A fit with one threshold. All fits have the same weights, so each test is evidence on all of them."""

    fit_id: str
    run_id: str
    aliases: set[str] = field(default_factory=set)
    is_retired: bool = False


class ModelLifecycle(RuleBasedStateMachine):
    def __init__(self, datasets, directory):
        super().__init__()
        self.datasets = datasets
        self.directory = Path(tempfile.mkdtemp(dir=directory))
        self.warehouse = self.directory / "warehouse"
        self.models = []
        """In the order of their last request."""
        self.is_refuting_by_test_id = {}
        self.retired_test_ids = set()

    def get_models_by_name(self):
        models = {name: model for model in self.models for name in (model.run_id, *sorted(model.aliases))}
        retired_first = sorted(self.models, key=lambda model: not model.is_retired)
        return models | {model.fit_id: model for model in retired_first}

    def select_name(self, index):
        """Return a name, its model, and whether commands must refuse it."""
        models_by_name = self.get_models_by_name()
        name = list(models_by_name)[index % len(models_by_name)]
        model = models_by_name[name]
        return name, model, model.is_retired or name in self.retired_test_ids

    @initialize(target_fpr=TARGET_FPRS, is_refuting=st.booleans())
    def fit_and_test_first_model(self, target_fpr, is_refuting):
        self.fit_model(target_fpr)
        self.test_model(0, is_refuting)

    @rule(target_fpr=TARGET_FPRS)
    def fit_model(self, target_fpr):
        result = fairad.fit(
            self.datasets.matching, model=MeanImage(), false_alarms=target_fpr, warehouse=self.warehouse
        )
        (summary,) = result.summary.to_pylist()
        model = self.get_models_by_name().get(summary["run_id"], Model(summary["fit_id"], summary["run_id"]))
        assert result.ok
        assert not model.is_retired
        self.models = [*(other for other in self.models if other is not model), model]

    @rule(index=INDICES, is_refuting=st.booleans())
    def test_model(self, index, is_refuting):
        name, model, is_refused = self.select_name(index)
        data = self.datasets.shifted if is_refuting else self.datasets.matching
        if is_refused:
            with pytest.raises(fairad.RunError, match="a reason"):
                fairad.test(name, data, image_only=True, warehouse=self.warehouse)
            return
        result = fairad.test(name, data, image_only=True, warehouse=self.warehouse)
        (summary,) = result.summary.to_pylist()
        assert summary["tested_run"] == model.run_id
        assert (summary["false_alarm_rate"] == 1) == is_refuting
        self.is_refuting_by_test_id[summary["run_id"]] = is_refuting
        model.aliases.add(summary["run_id"])

    @rule(index=INDICES)
    def retire_run(self, index):
        name, model, _ = self.select_name(index)
        name = model.run_id if Path(name).is_absolute() else name
        fairad.retire(name, why="a reason", warehouse=self.warehouse)
        if name in self.is_refuting_by_test_id:
            self.retired_test_ids.add(name)
        for other in self.models:
            other.is_retired |= name in (other.run_id, other.fit_id)

    @rule(index=INDICES)
    def export_model(self, index):
        name, model, is_refused = self.select_name(index)
        if not is_refused and not Path(name).is_absolute():
            output_directory = tempfile.mkdtemp(dir=self.directory)
            fairad.export(name, out=output_directory, onnx=False, warehouse=self.warehouse)
            model.aliases.add(output_directory)

    @invariant()
    def check_refuted_or_retired_model_meets_no_requirement(self):
        is_refuted = any(
            is_refuting and run_id not in self.retired_test_ids
            for run_id, is_refuting in self.is_refuting_by_test_id.items()
        )
        models_by_name = self.get_models_by_name()
        verdict = fairad.validate(list(models_by_name), max_false_alarms=MAX_FPR, warehouse=self.warehouse)
        rows = verdict.requirements.to_pylist()
        assert {row["run_id"] for row in rows} == {*self.is_refuting_by_test_id, *(m.run_id for m in self.models)}
        current_test_ids = self.is_refuting_by_test_id.keys() - self.retired_test_ids
        for row in rows:
            model = models_by_name[row["run_id"]]
            if is_refuted:
                assert row["answer"] == "not met"
            elif model.is_retired or row["run_id"] in self.retired_test_ids:
                assert row["answer"] != "met"
            elif not current_test_ids or current_test_ids & model.aliases:
                assert row["answer"] == "met"

    @invariant()
    def check_only_current_models_predict_and_export(self):
        image_file = self.datasets.matching / "test/good/000.png"
        for name, model in self.get_models_by_name().items():
            if not model.is_retired and name not in self.retired_test_ids:
                assert len(fairad.predict(name, image_file, warehouse=self.warehouse)) == 1
                continue
            with pytest.raises(fairad.RunError, match="a reason"):
                fairad.predict(name, image_file, warehouse=self.warehouse)
            with pytest.raises(fairad.RunError, match="a reason"):
                fairad.export(name, out=self.directory / "refused", warehouse=self.warehouse)


@pytest.mark.slow
def test_statements_use_all_evidence_under_every_id(shared_cache, tmp_path):
    datasets = shared_cache("evidence-data", generate_evidence_datasets)
    run_state_machine_as_test(lambda: ModelLifecycle(datasets, tmp_path), settings=SETTINGS)
