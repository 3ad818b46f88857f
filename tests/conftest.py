import gc
import os
import pickle

import pytest
from filelock import FileLock
from hypothesis import HealthCheck, settings

import fairad
from adversarial_names import create_imported_runs_warehouse
from archives import ArchivedWarehouse
from fairad.data.synthetic import generate_synthetic_category
from fairad_schemas.metadata import FORMAT_VERSION
from forked_worker import close_servers
from helpers import SMALL_BASELINE_SETTINGS
from in_process_worker import select_workers
from synthetic_datasets import (
    CLASSIFICATION_OPTIONS,
    SMALL_VAE_SETTINGS,
    generate_blob_dataset,
    generate_catalog_dataset,
)
from toy_detectors import MeanImage

gc.set_threshold(200_000)  # the frameworks hold millions of objects, which each full collection walks
settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)  # before `-m` deselects
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("real_data"):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def _use_fast_workers():
    with select_workers(use_fast_workers=True):
        yield
    close_servers()


@pytest.fixture(autouse=True)
def _use_subprocess_workers_if_required(request):
    is_required = request.node.get_closest_marker("subprocess_workers")
    with select_workers(use_fast_workers=not is_required):
        yield


@pytest.fixture(autouse=True)
def _isolated_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("FAIRAD_WAREHOUSE", raising=False)


@pytest.fixture(scope="session")
def shared_cache(tmp_path_factory):
    """Return a function that calls `create(directory)` once per name, across all pytest processes."""
    base_directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        base_directory = base_directory.parent
    cache_directory = base_directory / "shared"

    def get_or_create(name, create):
        result_file = cache_directory / f"{name}.pickle"
        with FileLock(cache_directory / f"{name}.lock"):
            if not result_file.exists():
                (cache_directory / name).mkdir(exist_ok=True)
                result_file.write_bytes(pickle.dumps(create(cache_directory / name)))
            return pickle.loads(result_file.read_bytes())

    return get_or_create


def assert_result_ok(result):
    assert result.ok, (result.outcomes, result.verdict.with_status("fail"))
    return result


@pytest.fixture(scope="session")
def washer_dataset(shared_cache):
    """34 fit, 6 validation and 22 test images."""
    return shared_cache(
        "data",
        lambda directory: generate_synthetic_category(
            directory / "washer", train_count=40, normal_test_count=10, count_per_defect_type=4, image_size=64
        ),
    )


@pytest.fixture(scope="session")
def baseline_result(shared_cache, washer_dataset):
    """Runs of PatchCore and the autoencoder, with small settings."""
    return assert_result_ok(
        shared_cache(
            "baselines",
            lambda warehouse: fairad.run(washer_dataset, settings=SMALL_BASELINE_SETTINGS, warehouse=warehouse),
        )
    )


@pytest.fixture(scope="session")
def image_only_result(shared_cache, washer_dataset):
    options = {"models": MeanImage(), "image_only": True}
    return assert_result_ok(
        shared_cache("image_only", lambda warehouse: fairad.run(washer_dataset, **options, warehouse=warehouse))
    )


@pytest.fixture(scope="session")
def imported_runs_warehouse(shared_cache, washer_dataset):
    return shared_cache("imported_runs", lambda directory: create_imported_runs_warehouse(washer_dataset, directory))


@pytest.fixture(scope="session")
def blob_dataset(shared_cache):
    return shared_cache("blobs", lambda directory: generate_blob_dataset(directory / "blobs.npz"))


@pytest.fixture(scope="session")
def class_split_result(shared_cache, blob_dataset):
    """Runs in pixel space and in the VAE's latent space."""
    options = {"spaces": ["pixel", "vae"], "settings": SMALL_VAE_SETTINGS}
    return assert_result_ok(
        shared_cache("splits", lambda warehouse: fairad.class_split(blob_dataset, **options, warehouse=warehouse))
    )


@pytest.fixture(scope="session")
def catalog_file(shared_cache):
    return shared_cache("catalogue", generate_catalog_dataset)


@pytest.fixture(scope="session")
def classification_options():
    return CLASSIFICATION_OPTIONS


@pytest.fixture(scope="session")
def classification_result(shared_cache, catalog_file):
    return assert_result_ok(
        shared_cache(
            "classified", lambda warehouse: fairad.classify(catalog_file, **CLASSIFICATION_OPTIONS, warehouse=warehouse)
        )
    )


@pytest.fixture(scope="session")
def current_format_archive(shared_cache):
    """Small stored runs of every study, in the current format."""
    return shared_cache("archive", lambda directory: ArchivedWarehouse(FORMAT_VERSION, directory))
