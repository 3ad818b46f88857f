"""Faults that invalidate a result, grouped by the check that must detect each.

A fault is either a function of a `RunEditor`, or SQL that changes the tables of a run or its fit. The file hashes
are updated after SQL, so that `files_intact` does not detect the fault instead of the check under test.
"""

import shutil
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from cell_mutations import copy_run_with_new_ids
from fairad_schemas.audits import AuditGroup, AuditGroupMember, CategoryAudit
from fairad_warehouse.audits import save_audit
from fairad_warehouse.store import Warehouse
from run_editor import FIT_METADATA, RUN_METADATA, RunEditor

IS_TEST_ROW = "partition = 'test'"
IS_VALIDATION_ROW = "partition = 'validation'"
IS_FIRST_TEST_ROW = f"{IS_TEST_ROW} AND position = 0"
IS_DEPLOYED_CLASSIFIER = "target = 'label' AND variant = 'main' AND model = 'logistic'"
IS_SCORED_ROW = "role = 'scored'"
IS_TRAINING_ROW = "role = 'learnt'"


@dataclass(frozen=True)
class Fault:
    study: str
    check_id: str
    injection: str | Callable[[RunEditor], object]

    def inject_into(self, run):
        if isinstance(self.injection, str):
            run.execute_sql(self.injection)
        else:
            self.injection(run)


def make_truncation_fault(name):
    return lambda run: run.write_file(name, run.get_file_path(name).read_bytes()[:-40], update_hash=False)


def copy_run_under_wrong_id(run):
    shutil.copytree(run.run_directory, run.run_directory.with_name("0123456789abcdef"))


def set_newer_fairad_version(run):
    run.update_metadata(lambda metadata: metadata["identity"]["implementation"].update(fairad="9.9"))


def remove_format_version(run):
    run.write_file(RUN_METADATA, b'{"image_auroc": 0.99}', update_hash=False)


def make_fit_identity_fault(**fields):
    return lambda run: run.update_metadata(lambda metadata: metadata["identity"].update(fields), FIT_METADATA)


def set_unknown_check_id(run):
    run.update_metadata(lambda metadata: metadata["identity"]["evidence"].update(checks=["partition_count"]))


def add_unmatched_annotation(run):
    counts = {"read": 7, "matched": 5, "excluded": 1}
    run.update_metadata(lambda metadata: metadata["context"].update(annotation_counts=counts))


def add_category_with_different_fit(run):
    refitted_run = copy_run_with_new_ids(run, "refitted")
    refitted_run.update_metadata(lambda metadata: metadata["identity"].update(category="ring"))


def make_audit_group_fault(*paths):
    """Return a fault that stores an audit of another dataset version, in which `paths` form one group."""

    def save_group_audit(run):
        manifest = {row["path"]: row for row in run.read_table("split_manifest").to_pylist()}
        members = [
            AuditGroupMember(path=path, partition=manifest[path]["partition"], is_anomaly=False) for path in paths
        ]
        audit = CategoryAudit(
            category="washer",
            contents="earlier",
            images=2,
            usual_agreement=0,
            agreement_limit=0.5,
            links=[],
            groups=[AuditGroup(name="part", members=members)],
            content_hashes={path: manifest[path]["content_sha256"] for path in paths},
        )
        save_audit(Warehouse(run.run_directory.parents[1]), audit)

    return save_group_audit


INSPECTION_FAULTS = {
    "annotations_matched": {"annotation without an image": add_unmatched_annotation},
    "ledger_adds_up": {
        "ignored image in use": "UPDATE ledger SET role = 'set aside' WHERE path = 'test/good/000.png'",
        "ledger image not in the dataset": "INSERT INTO ledger SELECT run_id, 'more.png', 'good', '', NULL FROM runs",
        "file in the ledger twice": "INSERT INTO ledger FROM ledger WHERE role = 'mask' LIMIT 1",
        "mask missing from the ledger": "DELETE FROM ledger WHERE image = 'test/dent/000.png'",
    },
    "audit_heeded": {
        "audit group spans fit and test": make_audit_group_fault("train/good/001.png", "test/good/000.png"),
    },
    "protocol_version": {
        "quantile changed under the old name": (
            "UPDATE parameters SET value = '0.9' WHERE name = 'threshold_quantile'"
        ),
        "parameter not recorded": "DELETE FROM parameters WHERE name = 'aupimo_fpr_lower'",
        "check that does not exist": set_unknown_check_id,
    },
    "same_split": {
        "another split seed": "UPDATE runs SET split_seed = 7",
        "digest from another split": "UPDATE runs SET fit_digest = validation_digest",
        "fit images in another order": "UPDATE split_manifest SET position = 33 - position WHERE partition = 'fit'",
        "edited group id": f"UPDATE split_manifest SET group_id = 'apart' WHERE {IS_FIRST_TEST_ROW}",
        "image's content swapped": (
            "UPDATE dataset_images SET content_sha256 = sha256('x') WHERE path = 'train/good/000.png'"
        ),
    },
    "same_metric_code": {
        "other metric code": "UPDATE pixel_evaluation SET metric_code = 'pixel-metrics-0'",
    },
    "partition_counts": {
        "missing training image": "DELETE FROM split_manifest WHERE partition = 'fit' AND position = 33",
        "validation merged into fit": f"UPDATE split_manifest SET partition = 'fit' WHERE {IS_VALIDATION_ROW}",
        "test label flipped": f"UPDATE split_manifest SET is_anomaly = NOT is_anomaly WHERE {IS_FIRST_TEST_ROW}",
        "test image moved to fit": "UPDATE split_manifest SET partition = 'fit' WHERE path = 'test/good/000.png'",
        "official category with other counts": "UPDATE runs SET category = 'bottle'",
    },
    "fit_only": {
        "fit on validation images": (
            "INSERT INTO fit_images SELECT (SELECT min(fit_id) FROM fit_images), 34 + position, path, pixel_sha256, "
            f"64, [], [] FROM split_manifest WHERE {IS_VALIDATION_ROW}"
        ),
        "fit on a subset": "DELETE FROM fit_images WHERE position > 30",
        "validation row in the coreset": (
            "UPDATE fit_images SET coreset_rows = [34 * 64 + 1] || coreset_rows[2:] WHERE len(coreset_rows) > 0 AND "
            "position < 5"
        ),
        "wrong coreset ranks with the correct sum": (
            "UPDATE fit_images SET coreset_ranks = [if(r IN (1, 3), 2, r) FOR r IN coreset_ranks]"
        ),
        "unrecorded coreset row": (
            "UPDATE fit_images SET coreset_rows = coreset_rows[2:], coreset_ranks = coreset_ranks[2:] WHERE "
            "list_contains(coreset_ranks, 5)"
        ),
        "test image's pixels under a fit image's name": (
            "UPDATE fit_images SET pixel_sha256 = "
            f"(SELECT pixel_sha256 FROM split_manifest WHERE {IS_FIRST_TEST_ROW}) WHERE position = 0"
        ),
    },
    "threshold_source": {
        "threshold from test scores": (
            f"UPDATE runs SET threshold = (SELECT median(score) FROM scores WHERE {IS_TEST_ROW})"
        ),
        "threshold source recorded as test": "UPDATE runs SET threshold_source = 'test'",
        "the highest validation score dropped": (
            f"DELETE FROM scores WHERE score = (SELECT max(score) FROM scores WHERE {IS_VALIDATION_ROW})"
        ),
        "edited validation score": (f"UPDATE scores SET score = score * 3 WHERE {IS_VALIDATION_ROW} AND position = 0"),
        "threshold under another rule": "UPDATE thresholds SET rule = 'conformal'",
    },
    "same_test_set": {
        "dropped test image": f"DELETE FROM scores WHERE {IS_TEST_ROW} AND position = 3",
        "repeated test image": f"INSERT INTO scores FROM scores WHERE {IS_FIRST_TEST_ROW}",
        "reordered test images": f"UPDATE scores SET position = 21 - position WHERE {IS_TEST_ROW}",
        "other masks for one model": lambda run: run.replace_array("masks/00000.npy", np.ones((64, 64), bool)),
    },
    "canonical_maps": {
        "maps of another size": "UPDATE map_refs SET height = 224, width = 224 WHERE kind = 'map'",
        "maps of another type": "UPDATE map_refs SET dtype = 'uint8' WHERE kind = 'map'",
        "map file smaller than its record": lambda run: run.replace_array(
            "maps/test/00000.npy", np.zeros((32, 32), np.float32)
        ),
        "map not recorded": "DELETE FROM map_refs WHERE file = 'maps/test/00002.npy'",
    },
    "aupimo_settings": {
        "other AUPIMO bounds": "UPDATE pixel_evaluation SET aupimo_fpr_upper = 0.1",
        "fewer AUPIMO thresholds": "UPDATE pixel_evaluation SET aupimo_num_thresholds = 300",
    },
    "no_fallback": {
        "metric replaced by 0.0": "UPDATE metrics SET value = 0, ci_low = 0 WHERE metric = 'pixel_aupimo'",
        "metric missing": "DELETE FROM metrics WHERE metric = 'pixel_auroc'",
        "SegF1 at its best threshold": "UPDATE pixel_scores SET seg_false_positives = 0",
        "sPRO without per-image values": (
            "INSERT INTO metrics SELECT run_id, 'pixel_spro', 0.9, NULL, NULL, NULL FROM runs"
        ),
        "metric NULL without a reason": "UPDATE metrics SET value = NULL WHERE metric = 'pixel_aupro'",
        "edited score": f"UPDATE scores SET score = 0, flagged = false WHERE {IS_TEST_ROW} AND position = 20",
        "missing per-image AUPIMO": f"UPDATE scores SET aupimo = NULL WHERE {IS_FIRST_TEST_ROW}",
        "defect type's recall edited": "UPDATE breakdown SET value = 0.123 WHERE metric = 'recall'",
    },
    "resamples_agree": {
        "narrowed interval": "UPDATE metrics SET ci_low = value WHERE metric = 'pixel_auroc'",
        "zero-width intervals and constant resamples": (
            "UPDATE metrics SET ci_low = value, ci_high = value WHERE metric = 'image_auroc'; "
            "UPDATE resamples SET replicates = [0.75 FOR x IN replicates] WHERE metric = 'image_auroc'"
        ),
        "resamples in another order": "UPDATE resamples SET replicates = list_sort(replicates)",
        "narrowed interval of a defect type": "UPDATE breakdown SET ci_low = value WHERE metric = 'recall'",
        "warning's p-value raised": "UPDATE metrics SET value = 0.987 WHERE metric = 'shift_p_value'",
        "inflated oracle metric": "UPDATE metrics SET value = 0.987 WHERE metric = 'oracle_pb2'",
        "truncated resamples": "UPDATE resamples SET replicates = replicates[:100]",
    },
    "confusion_counts": {
        "extra true positive": "UPDATE metrics SET value = value + 1 WHERE metric = 'true_positives'",
        "F1 at its best threshold": "UPDATE metrics SET value = value * 0.99 WHERE metric = 'f1_score'",
        "flipped verdict": f"UPDATE scores SET flagged = NOT flagged WHERE {IS_FIRST_TEST_ROW}",
    },
    "no_historical_results": {
        "run directory copied under another id": copy_run_under_wrong_id,
        "another run's rows": "UPDATE metrics SET run_id = 'ffffffffffffffff'",
    },
    "run_identity": {
        "run under another model's name": "UPDATE runs SET model = 'ours'",
        "edited fairad version": set_newer_fairad_version,
        "attested fitting claimed for a run": "UPDATE runs SET fitting = 'attested'",
        "run on another fit": "UPDATE runs SET fit_id = 'ffffffffffffffff'",
    },
    "pilot_reviewed": {
        "pilot that never ran": "INSERT INTO pilots SELECT run_id, 'ffffffffffffffff', frozen_at FROM freezes",
    },
    "frozen_before_test": {
        "test images before the freeze": "UPDATE freezes SET first_test_at = frozen_at - INTERVAL 1 SECOND",
        "model changed during scoring": "UPDATE freezes SET model_sha256_after = sha256('x')",
        "model replaced after the run": lambda run: run.write_file("model/bank.safetensors", b"other"),
        "threshold moved after the freeze": "UPDATE freezes SET threshold = threshold * 1.1",
    },
    "no_shared_content": {
        "the same pixels in fit and test": "UPDATE split_manifest SET pixel_sha256 = sha256('x') WHERE position = 0",
        "group spans fit and validation": (
            f"UPDATE split_manifest SET group_id = 'part' WHERE position = 0 AND NOT {IS_TEST_ROW}"
        ),
    },
    "masks_survive": {
        "mask wrongly marked as empty": f"UPDATE split_manifest SET mask_rule = 'empty' WHERE {IS_FIRST_TEST_ROW}",
        "mask erased by resizing": "UPDATE pixel_scores SET defect_pixels = 0 WHERE path = 'test/dent/000.png'",
    },
    "batch_independent": {
        "score that depends on its batch": "UPDATE scores SET score_alone = score_alone * 1.01",
        "map that depends on its batch": "UPDATE scores SET map_change_alone = 0.2 WHERE score_alone IS NOT NULL",
        "no image scored alone": "UPDATE scores SET score_alone = NULL",
    },
    "files_intact": {
        "deleted table": lambda run: (run.run_directory / "scores.parquet").unlink(),
        "truncated table": make_truncation_fault("metrics.parquet"),
        "truncated map": make_truncation_fault("maps/test/00004.npy"),
        "extra column": "ALTER TABLE scores ADD COLUMN note VARCHAR",
        "retyped column": "ALTER TABLE scores ALTER score TYPE VARCHAR",
        "NaN score": f"UPDATE scores SET score = 'nan' WHERE {IS_FIRST_TEST_ROW}",
        "infinite score": f"UPDATE scores SET score = 'inf' WHERE {IS_FIRST_TEST_ROW}",
        "unversioned run": remove_format_version,
        "deleted fit": lambda run: shutil.rmtree(run.fit_directory),
        "truncated model": make_truncation_fault("model/bank.safetensors"),
    },
    "fit_identity": {
        "fit's setting edited": make_fit_identity_fault(arguments={"input_size": 32}),
        "fit under another seed": "UPDATE fits SET seed = 7",
        "another device claimed": "UPDATE fits SET device = 'cuda'",
        "validation image differs from the fit's": (
            "UPDATE split_manifest SET pixel_sha256 = sha256('x') WHERE partition = 'validation' AND position = 0"
        ),
        "held-out scores that are not the run's": "UPDATE held_out_scores SET score = score / 2 WHERE position = 0",
        "frozen model differs from the scoring model": "UPDATE fits SET model_sha256 = sha256('x')",
    },
}

CALIBRATION_FAULTS = {
    "folds_unseen": {
        "fold model fitted on its own fold": (
            f"INSERT INTO fold_images SELECT * REPLACE ('learnt' AS role) FROM fold_images WHERE {IS_SCORED_ROW}"
        ),
        "fold model fitted on a renamed held-out image": (
            f"UPDATE fold_images SET pixel_sha256 = "
            f"(SELECT min(pixel_sha256) FROM fold_images WHERE {IS_SCORED_ROW} AND fold = 0) "
            f"WHERE {IS_TRAINING_ROW} AND fold = 0"
        ),
        "group spans several folds": "UPDATE split_manifest SET group_id = 'one part' WHERE position < 20",
        "unscored image": "DELETE FROM held_out_scores WHERE position = 7",
    },
    "promise_follows": {
        "threshold below the conformal rank": "UPDATE runs SET threshold = threshold * 0.9",
        "unattainable target FPR": "UPDATE metrics SET value = 0.01 WHERE metric LIKE 'promised%'",
        "upper bound that is too low": "UPDATE metrics SET value = value * 0.9 WHERE metric LIKE '%upper_bound'",
    },
    "fit_only": {"final model fitted on a subset": "DELETE FROM fit_images WHERE position = 3"},
}

FROZEN_MODEL_FAULTS = {
    "unseen_only": {
        "seen image that is counted": (
            "UPDATE split_manifest SET pixel_sha256 = (SELECT min(pixel_sha256) FROM seen_images) WHERE position = 0"
        ),
        "deleted seen image": "DELETE FROM seen_images WHERE pixel_sha256 < '4'",
        "unseen image marked as dropped": "UPDATE dataset_images SET dropped = true WHERE path = 'dent/000.png'",
    },
    "threshold_source": {"stored model under another threshold": "UPDATE runs SET threshold = threshold * 1.001"},
}

CLASS_SPLIT_FAULTS = {
    "held_out_unseen": {
        "the held-out class in a scorer's pool": "UPDATE class_fits SET samples = 160 WHERE learner = 'iforest'",
        "one VAE for all rounds": (
            "UPDATE class_fits SET samples_digest = (SELECT min(samples_digest) FROM class_fits) WHERE learner = 'vae'"
        ),
        "neighbor from the held-out class": (
            "UPDATE class_scores SET nearest = 0 WHERE held_out = '0' AND scorer = 'lof'"
        ),
    },
    "same_samples": {
        "scorer that skips a sample": "DELETE FROM class_scores WHERE scorer = 'knn' AND sample = 200",
        "missing round": "DELETE FROM class_scores WHERE held_out = '2'",
        "group spans train and test": "UPDATE class_samples SET group_id = 'one part' WHERE sample IN (0, 200)",
        "relabeled sample": "UPDATE class_samples SET label = '1' WHERE sample = 0",
    },
    "scores_not_flipped": {
        "scores negated": "UPDATE class_scores SET score = -score WHERE held_out = '1' AND scorer = 'knn'",
        "scores subtracted from 1": "UPDATE class_scores SET score = 1 - score WHERE scorer = 'iforest'",
    },
    "rates_follow": {
        "AUROC flipped": "UPDATE class_aurocs SET auroc = 1 - auroc, ci_low = 0, ci_high = 1 WHERE held_out = '1'",
        "rate edited": "UPDATE metrics SET value = 0.123, ci_low = 0, ci_high = 1 WHERE metric = 'inversion_rate'",
    },
    "diagnostics_present": {
        "results without diagnostics": "DELETE FROM class_leakage",
        "sample as its own neighbor": "UPDATE class_leakage SET neighbours = [sample] || neighbours[2:]",
        "neighbors from the sample's own group": "UPDATE class_samples SET group_id = partition || label",
        "leakage understated": "UPDATE metrics SET value = value / 2 WHERE metric = 'leakage'",
    },
}

CLASSIFICATION_FAULTS = {
    "groups_disjoint": {
        "group in two partitions": (
            "UPDATE record_splits SET partition = if(partition = 'test', 'train', 'test') WHERE record_id = 'r20' AND"
            " split = 'main'"
        ),
        "one artist in two groups": "UPDATE records SET group_id = 'apart' WHERE record_id = 'r20'",
        "renamed leaky split": ("UPDATE record_splits SET split = 'random' WHERE split LIKE 'random%'"),
    },
    "same_group_zero": {
        "record that retrieves itself": "UPDATE retrievals SET reference_id = record_id WHERE rank = 1",
    },
    "group_cap_holds": {
        "the cap ignored": "UPDATE records SET status = 'modelled' WHERE status = 'capped'",
    },
    "one_split": {
        "model trained on other records": "UPDATE classifiers SET train_digest = sha256('x') WHERE model = 'svm'",
        "model on the leaky split": "UPDATE classifiers SET split = 'random_split:leaky' WHERE model = 'vote'",
        "misclassifications deleted": "DELETE FROM predictions WHERE model = 'majority' AND predicted <> truth",
    },
    "tuned_on_validation": {
        "another C than validation chose": (
            f"UPDATE classifiers SET c = if(c = 1, 0.1, 1) WHERE {IS_DEPLOYED_CLASSIFIER}"
        ),
        "C tuned on test records": (
            f"UPDATE tuning SET record_id = "
            f"(SELECT min(record_id) FROM predictions WHERE {IS_DEPLOYED_CLASSIFIER} AND {IS_TEST_ROW}) WHERE c = 1"
        ),
        "candidate C tried on fewer records": (
            "DELETE FROM tuning WHERE c = 0.01 AND record_id = (SELECT min(record_id) FROM tuning)"
        ),
        "another temperature": f"UPDATE classifiers SET temperature = 19 WHERE {IS_DEPLOYED_CLASSIFIER}",
        "another abstention threshold": (
            f"UPDATE classifiers SET abstention_threshold = 0.123 WHERE {IS_DEPLOYED_CLASSIFIER}"
        ),
    },
    "metrics_follow": {
        "macro-F1 edited": (
            "UPDATE classification_metrics SET value = 0.999, ci_high = 1 WHERE metric = 'macro_f1' AND model = "
            "'majority'"
        ),
        "narrowed interval of macro-F1": "UPDATE classification_metrics SET ci_low = value WHERE metric = 'macro_f1'",
        "calibration error replaced by 0": "UPDATE classification_metrics SET value = 0 WHERE metric = 'ece_before'",
        "edited retrieval metric": "UPDATE classification_metrics SET value = 0.123 WHERE metric = 'hit@5'",
        "prediction corrected": (
            f"UPDATE predictions SET predicted = truth "
            f"WHERE model = 'majority' AND {IS_TEST_ROW} AND standing = 'supported'"
        ),
    },
}

FEW_SHOT_FAULTS = {
    "shots_drawn": {
        "one shot more than claimed": (
            "UPDATE split_manifest SET partition = 'fit' WHERE partition = 'spare' AND position = 0"
        ),
        "sampled shot swapped with a spare image": (
            "UPDATE split_manifest SET partition = if(partition = 'fit', 'spare', 'fit') "
            "WHERE partition IN ('fit', 'spare') AND position = 0"
        ),
        "shots sampled with another seed": "UPDATE runs SET seed = 7",
    },
    "fit_only": {
        "fit on a spare image": (
            "INSERT INTO fit_images SELECT (SELECT min(fit_id) FROM fit_images), 4, path, pixel_sha256, NULL, [], [] "
            "FROM split_manifest WHERE partition = 'spare' AND position = 0"
        )
    },
}

MULTI_CLASS_FAULTS = {
    "one_model": {
        "fit images sorted by category": (
            "UPDATE split_manifest AS image SET position = (SELECT count(*) FROM split_manifest AS other "
            "WHERE other.partition = 'fit' AND other.path < image.path) WHERE partition = 'fit'"
        ),
        "fit on the tested category alone": "DELETE FROM split_manifest WHERE path LIKE 'ring/%'",
        "category tested with another fit": add_category_with_different_fit,
    },
    "threshold_source": {
        "per-category threshold recorded as the shared one": (
            "UPDATE runs SET threshold = 1.01 * (SELECT value FROM metrics WHERE metric = 'own_threshold')"
        )
    },
    "resamples_agree": {
        "inflated per-category metrics": "UPDATE metrics SET value = ci_high WHERE metric LIKE 'own_f%'"
    },
}

STRESS_FAULTS = {
    "stress_follows": {
        "missing test image": "DELETE FROM split_manifest WHERE position = 0",
        "threshold adapted to the condition": "UPDATE freezes SET threshold = 2 * threshold",
        "model adapted to the condition": "UPDATE freezes SET model_sha256 = sha256('x')",
    }
}

FAULTS_BY_STUDY = {
    "inspection": INSPECTION_FAULTS,
    "calibration": CALIBRATION_FAULTS,
    "frozen": FROZEN_MODEL_FAULTS,
    "few_shot": FEW_SHOT_FAULTS,
    "one_model": MULTI_CLASS_FAULTS,
    "stress": STRESS_FAULTS,
    "class_split": CLASS_SPLIT_FAULTS,
    "classification": CLASSIFICATION_FAULTS,
}

FAULTS = {
    f"{study}/{check_id}/{description}": Fault(study, check_id, injection)
    for study, faults_by_check in FAULTS_BY_STUDY.items()
    for check_id, injections in faults_by_check.items()
    for description, injection in injections.items()
}
