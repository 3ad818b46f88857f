import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import softmax
from sklearn.metrics import accuracy_score, balanced_accuracy_score, f1_score, log_loss
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fairad
from archives import ArchivedWarehouse
from fairad.studies.classification import calibration, partitions
from fairad.studies.classification.grouping import find_near_duplicate_links, group_records
from fairad.studies.classification.models import ClassifierInputs, fit_classifiers
from fairad.studies.classification.records import ClassificationRecord
from fairad.studies.classification.targets import build_targets
from fairad_schemas.protocols import ClassificationProtocol
from helpers import copy_with_hard_links, find_run_directory, read_stored_rows

DEPLOYED_MODEL = {"variant": "main", "model": "logistic"}


def filter_rows(rows, **column_values):
    return [row for row in rows if row.items() >= column_values.items()]


def get_metrics(result, **column_values):
    return {row["metric"]: row["value"] for row in filter_rows(result.metrics.to_pylist(), **column_values)}


def read_records_by_id(result):
    return {row["record_id"]: row for row in read_stored_rows(result, "records")}


def create_records(link_values_per_record):
    return [
        ClassificationRecord(
            record_id=f"{index:03}",
            image="",
            image_file=Path(),
            content_sha256=str(index),
            source_url="",
            label="ab"[index % 2],
            narrower=None,
            collection="XY"[index // 2 % 2],
            year_range=None,
            period=None,
            link_keys=tuple(("key", str(value)) for value in link_values),
        )
        for index, link_values in enumerate(link_values_per_record)
    ]


def assert_predictions_match_run(classifier, run_directory, image_directory, max_image_count=None):
    """Predict the test images of a run on the synthetic catalog, and compare the result with the run's tables."""

    def read_table_rows(name):
        return pq.read_table(run_directory / f"{name}.parquet").to_pylist()

    expected_rows = filter_rows(read_table_rows("predictions"), **DEPLOYED_MODEL, partition="test")
    record_ids = sorted({row["record_id"] for row in expected_rows})[:max_image_count]
    assert record_ids
    files = [image_directory / f"{int(record_id.removeprefix('r'))}.png" for record_id in record_ids]
    classifier_rows = filter_rows(read_table_rows("classifiers"), **DEPLOYED_MODEL)
    thresholds = {row["target"]: row["abstention_threshold"] or np.inf for row in classifier_rows}
    retrieval_rows = sorted(read_table_rows("retrievals"), key=lambda row: row["rank"])

    for record_id, actual in zip(record_ids, classifier.predict(files).to_pylist(), strict=True):
        for expected in filter_rows(expected_rows, record_id=record_id):
            column, _, parent_label = expected["target"].partition(":")
            if parent_label not in ("", actual["label"]):  # `predict` applied the head of another label
                continue
            prefix = "" if column == "label" else f"{column}_"
            assert actual[column] == expected["predicted"]
            assert actual[f"{prefix}confidence"] == pytest.approx(expected["confidence"], abs=1e-4)
            assert actual[f"{prefix}abstains"] == (expected["confidence"] < thresholds[expected["target"]])
        reference_ids = [row["reference_id"] for row in filter_rows(retrieval_rows, record_id=record_id)]
        assert actual["nearest"].split("|") == reference_ids[:3]


@pytest.fixture
def write_catalog(classification_result, catalog_file, tmp_path):
    """A function that writes a copy of the catalog with transformed lines. The warehouse has its embeddings cached."""
    directory = copy_with_hard_links(catalog_file.parent, tmp_path / catalog_file.parent.name)
    shutil.copytree(classification_result.warehouse, tmp_path / "fairad-results")

    def write_records(transform_lines):
        header, *lines = catalog_file.read_text().splitlines()
        records_file = directory / "records.csv"
        records_file.unlink()  # it is a hard link to the shared file
        records_file.write_text("\n".join([header, *transform_lines(lines)]))
        return records_file

    return write_records


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_stored_metrics_match_sklearn(classification_result):
    predictions = read_stored_rows(classification_result, "predictions")
    predictions = filter_rows(predictions, partition="test", standing="supported")
    classifiers = read_stored_rows(classification_result, "classifiers")
    assert {row["target"] for row in classifiers} == {"label", "period", "narrower:red", "narrower:blue"}
    expected_variants = {"main", "collections:A -> B", "collections:B -> A", "random_split:leaky"}
    assert {row["variant"] for row in classifiers} == expected_variants
    for classifier in classifiers:
        key = {column: classifier[column] for column in ("target", "variant", "model")}
        rows = filter_rows(predictions, **key)
        metrics = get_metrics(classification_result, **key)
        true_labels = [row["truth"] for row in rows]
        predicted_labels = [row["predicted"] for row in rows]
        expected_f1 = f1_score(true_labels, predicted_labels, labels=sorted(set(true_labels)), average="macro")
        assert metrics["macro_f1"] == pytest.approx(expected_f1)
        assert metrics["balanced_accuracy"] == pytest.approx(balanced_accuracy_score(true_labels, predicted_labels))
        assert metrics["accuracy"] == pytest.approx(accuracy_score(true_labels, predicted_labels))
        if classifier["model"] == "logistic":
            probabilities = softmax([row["logits"] for row in rows], axis=1)
            expected_loss = log_loss(true_labels, probabilities, labels=classifier["classes"])
            assert metrics["nll_before"] == pytest.approx(expected_loss)
    assert get_metrics(classification_result, target="label", **DEPLOYED_MODEL)["accuracy"] > 0.7


def test_run_reports_duplicates_capped_records_and_unsupported_labels(classification_result):
    records = read_records_by_id(classification_result)
    details = classification_result.details
    assert records["zz-copy"]["status"] == "duplicate"
    assert sorted(records[f"r{index:02}"]["status"] for index in range(8)) == ["capped"] * 4 + ["modelled"] * 4
    assert details["largest_groups"].sort_by("rank")["links"][0].as_py() == "creator hand 0 (8)"
    assert "rare" in details["unsupported_predictions"]["truth"].to_pylist()
    assert get_metrics(classification_result, model="retrieval")["same_group@10"] == 0
    assert any("groups are tested" in note for note in details["notes"]["note"].to_pylist())


def test_random_ranking_precision_equals_fraction_of_relevant_references(classification_result):
    records = read_records_by_id(classification_result)
    split_rows = filter_rows(read_stored_rows(classification_result, "record_splits"), split="main")
    train_group_ids = {records[row["record_id"]]["group_id"] for row in filter_rows(split_rows, partition="train")}
    test_labels = [records[row["record_id"]]["label"] for row in filter_rows(split_rows, partition="test")]
    reference_labels = [
        row["label"] for row in records.values() if row["group_id"] in train_group_ids and row["status"] != "duplicate"
    ]
    expected = np.mean([reference_labels.count(label) / len(reference_labels) for label in test_labels])
    metrics = get_metrics(classification_result, target="label", model="random_ranking")
    assert metrics["precision@5"] == pytest.approx(expected)
    assert metrics["hit@1"] == pytest.approx(expected)
    assert metrics["hit@5"] > metrics["hit@1"]


def test_export_writes_all_artifacts(classification_result, tmp_path):
    warehouse = classification_result.warehouse
    directory = fairad.export(classification_result.run_ids[0], out=tmp_path / "out", warehouse=warehouse)

    def read_json(name):
        return json.loads((directory / f"{name}.json").read_text())

    metric_rows = read_json("metrics")
    deployed_rows = filter_rows(metric_rows, target="label", **DEPLOYED_MODEL)
    confusion_total = sum(row["value"] for row in filter_rows(deployed_rows, metric="confusion"))
    support_total = sum(row["value"] for row in filter_rows(deployed_rows, metric="class_support"))
    assert confusion_total == support_total > 0
    assert sum("class" not in row for row in metric_rows) == len(classification_result.metrics)
    assert len(read_json("settings")["sha256"]) == 64
    assert "photography" in read_json("model_card")["not_claimed"][0]

    failures = read_json("failures")
    assert failures
    for row in failures:
        assert row["truth"] != row["predicted"]
        assert len(row["nearest"]) == 3

    for name, expected in (("predictions", {"validation", "test"}), ("splits", {"train", "validation", "test"})):
        with (directory / f"{name}.csv").open() as file:
            assert {row["partition"] for row in csv.DictReader(file)} == expected
    report = (directory / "report.md").read_text()
    assert "## Confusion in label" in report
    assert "| label | main | logistic |" in report
    assert len(fairad.sql("FROM latest_classification", warehouse=warehouse)) == len(classification_result.metrics)


def test_reordered_rows_are_cache_hit(write_catalog, classification_options):
    result = fairad.classify(write_catalog(reversed), **classification_options)
    assert result.outcomes[0].status == "cached"


@pytest.mark.slow
def test_small_collections_are_reported_in_one_note(write_catalog, classification_options):
    result = fairad.classify(write_catalog(list), **classification_options | {"collection": "artist"})
    (note,) = [note for note in result.details["notes"]["note"].to_pylist() if "collections" in note]
    assert result.ok
    assert note.startswith("No pair of the 33 collections is evaluable")


@pytest.mark.parametrize(
    ("transform_lines", "options", "message"),
    [
        (list, {"label": "color"}, "no column color"),
        (list, {"links": "museum"}, "too few for 4 folds. The largest group holds .* linked by museum"),
        (list, {"label": "id"}, "protocol.min_class"),
        (lambda lines: [lines[0].replace("0.png", "gone.png"), *lines[1:]], {}, "row 2: gone.png does not exist"),
        (lambda lines: [*lines[:3], lines[3].replace("1503,", "late,"), *lines[4:]], {}, "row 5 has the date 'late'"),
        (lambda lines: [*lines, lines[0]], {}, "r00 is listed 2 times"),
        (lambda lines: [lines[0].replace("0.png", "records.csv"), *lines[1:]], {}, "records.csv is not a PNG"),
    ],
)
def test_classify_rejects_invalid_input(write_catalog, classification_options, transform_lines, options, message):
    with pytest.raises(fairad.InputError, match=message):
        fairad.classify(write_catalog(transform_lines), **classification_options | options)


@settings(max_examples=20)
@given(st.lists(st.sets(st.integers(0, 200), max_size=2), min_size=50, max_size=80), st.randoms())
def test_groups_are_order_independent_and_never_span_partitions(link_values_per_record, random):
    protocol = ClassificationProtocol(
        min_class=5, train_folds=2, validation_folds=1, test_folds=1, collection_min_train=2, collection_min_test=1
    )
    records = create_records(link_values_per_record + [()] * 24)  # unlinked records ensure enough groups
    grouped = group_records(records, {}, [], protocol)
    shuffled_records = random.sample(records, len(records))
    assert group_records(shuffled_records, {}, [], protocol).build_record_rows() == grouped.build_record_rows()

    (target,) = build_targets(grouped, protocol, [])
    main_split = partitions.build_main_split(grouped, target, protocol)
    for split in (main_split, *partitions.build_collection_splits(grouped, target, protocol, [])):
        keys_per_partition = [
            {key for index in indices for key in (*records[index].link_keys, grouped.group_ids[index])}
            for indices in split.indices_by_partition.values()
        ]
        assert sum(map(len, keys_per_partition)) == len(set().union(*keys_per_partition))


def test_near_duplicate_links_are_transitive():
    angles = np.array([0, 0.3, 0.6, 1.2, *np.arange(9) * 0.45 + 1.8])  # cos(0.3) is 0.955, above the threshold
    embeddings = np.column_stack([np.cos(angles), np.sin(angles)])
    links, protocol = find_near_duplicate_links(create_records([()] * 13), embeddings, ClassificationProtocol())
    component_ids = [component_id for _, (_, component_id) in links]
    assert component_ids[:5] == ["000", "000", "000", "003", "004"]
    assert not protocol.duplicate_detail


@pytest.fixture
def classifier_inputs():
    """90 training, 30 validation and 30 test points in three classes."""
    classes = np.arange(150) % 3
    points = np.random.default_rng(0).normal(size=(150, 6)) + 1.5 * np.eye(6)[classes]
    return ClassifierInputs(points[:90], classes[:90], points[90:], classes[90:120])


def test_vote_confidence_matches_sklearn(classifier_inputs):
    outputs = fit_classifiers(classifier_inputs, ["vote"], ClassificationProtocol())
    neighbors = KNeighborsClassifier(10, metric="cosine", weights=lambda distances: 1 - distances)
    pipeline = make_pipeline(StandardScaler(), neighbors)
    pipeline.fit(classifier_inputs.train_embeddings, classifier_inputs.train_classes)
    expected = pipeline.predict_proba(classifier_inputs.query_embeddings).max(axis=1)
    np.testing.assert_allclose(outputs["vote"].confidence, expected)


def test_tuned_parameters_do_not_depend_on_test_records(classifier_inputs):
    model_names = ["logistic", "svm"]
    original_outputs = fit_classifiers(classifier_inputs, model_names, ClassificationProtocol())
    classifier_inputs.query_embeddings[30:] *= -1
    modified_outputs = fit_classifiers(classifier_inputs, model_names, ClassificationProtocol())
    for model in model_names:
        for parameter in ("c", "temperature", "abstention_threshold"):
            assert getattr(original_outputs[model], parameter) == getattr(modified_outputs[model], parameter)


def test_calibration_error_and_abstention_threshold_match_worked_example():
    confidence = np.array([0.95, 0.91, 0.75, 0.55])
    is_correct = np.array([True, True, False, True])
    expected_error = (2 * 0.07 + 0.75 + 0.45) / 4
    assert calibration.compute_expected_calibration_error(confidence, is_correct) == pytest.approx(expected_error)
    assert calibration.find_abstention_threshold(confidence, is_correct, 0.9) == 0.91
    assert calibration.find_abstention_threshold(confidence, is_correct, 0.75) == 0.55
    assert calibration.find_abstention_threshold(confidence, ~is_correct, 0.9) is None


def test_fit_temperature_matches_worked_example():
    # Three of four predictions are correct, so the calibrated odds are 3 to 1.
    temperature = calibration.fit_temperature(np.tile([0.0, 5.0], (4, 1)), np.array([1, 1, 1, 0]))
    assert temperature == pytest.approx(5 / np.log(3), rel=1e-3)


def test_exported_classifier_reproduces_stored_predictions(classification_result, catalog_file):
    (run_id,) = classification_result.run_ids
    export_directory = fairad.export(run_id, out="out", warehouse=classification_result.warehouse)
    run_directory = find_run_directory(classification_result.warehouse, run_id)
    with fairad.load(export_directory) as classifier:
        assert_predictions_match_run(classifier, run_directory, catalog_file.parent)

    (export_directory / "classifier.safetensors").write_bytes(b"")
    with pytest.raises(fairad.RunError, match="not the file"):
        fairad.load(export_directory)


@pytest.mark.slow
def test_format_2_classifier_reproduces_stored_predictions(catalog_file, tmp_path):
    # The archive does not contain the images. They are those of `catalog_file`, which is generated from a fixed seed.
    archive = ArchivedWarehouse(2, tmp_path)
    run_id = archive.run_ids["classification"]
    run_directory = find_run_directory(archive.warehouse, run_id)
    with fairad.load(run_id, warehouse=archive.warehouse) as classifier:
        assert_predictions_match_run(classifier, run_directory, catalog_file.parent, max_image_count=6)


def test_imprecise_dates_have_separate_metrics(classification_result):
    records = read_records_by_id(classification_result)
    predictions = read_stored_rows(classification_result, "predictions")
    spanning_rows = filter_rows(predictions, target="period", **DEPLOYED_MODEL, partition="test", standing="spanning")
    overlaps = [int(row["predicted"][:4]) + 99 >= records[row["record_id"]]["first_year"] for row in spanning_rows]
    metrics = get_metrics(classification_result, target="period", **DEPLOYED_MODEL)
    assert metrics["imprecise_records"] == len(spanning_rows) > 0
    assert metrics["imprecise_range_compatible_accuracy"] == pytest.approx(np.mean(overlaps))
    assert metrics["range_compatible_accuracy"] == pytest.approx(metrics["accuracy"])


@pytest.mark.slow
def test_precomputed_embeddings_support_compare_and_predict():
    rng = np.random.default_rng(0)
    classes = np.arange(400) % 2
    informative_embeddings = rng.normal(size=(400, 32)) + classes[:, None]
    noise_embeddings = rng.normal(size=(400, 32))
    labels = [("Oil" if index % 10 == 0 else "oil", "ink")[class_id] for index, class_id in enumerate(classes)]
    lines = [f'w{index},{labels[index]},"{vector.tolist()}"' for index, vector in enumerate(noise_embeddings)]
    Path("works.csv").write_text("\n".join(["id,label,embedding", *lines]))
    np.save("good.npy", informative_embeddings)
    noise_result = fairad.classify("works.csv")
    informative_result = fairad.classify("works.csv", embeddings="good.npy")
    assert noise_result.ok
    assert informative_result.ok
    assert "'Oil' was read as 'oil'." in noise_result.details["notes"]["note"].to_pylist()

    comparison = fairad.compare()
    assert "among embeddings, embedding[file=good] is better than embedding." in comparison.conclusions[-1]
    noise_differences = filter_rows(comparison.differences.to_pylist(), among="classifiers on embedding")
    assert len(noise_differences) == 10
    assert not any(row["decided"] for row in noise_differences if row["behind"] != "majority")
    assert "Which classifier wins" in fairad.report().read_text()

    (run_id,) = informative_result.run_ids
    predicted_labels = fairad.predict(run_id, "good.npy")["label"].to_pylist()
    expected_rows = filter_rows(read_stored_rows(informative_result, "predictions"), target="label", **DEPLOYED_MODEL)
    assert expected_rows
    for row in expected_rows:
        assert predicted_labels[int(row["record_id"].removeprefix("w"))] == row["predicted"]
    with pytest.raises(fairad.InputError, match="rows of 32"):
        fairad.predict(run_id, informative_embeddings[:, :5])

    np.save("good.npy", informative_embeddings[1:])
    with pytest.raises(fairad.InputError, match="399 rows for 400"):
        fairad.classify("works.csv", embeddings="good.npy")
