"""Fits share their identical model files, and `prune` counts only the space that it frees."""

import os
import shutil

import pytest

import fairad
from fairad_schemas.identity import FitIdentity
from fairad_schemas.metadata import Decision, get_utc_now
from fairad_warehouse import pruning
from fairad_warehouse.deduplication import MIN_SHARED_FILE_BYTES
from fairad_warehouse.inventory import Inventory
from fairad_warehouse.merging import MergePlan
from fairad_warehouse.staging import open_fit_transaction
from fairad_warehouse.stamps import WarehouseState
from fairad_warehouse.store import Warehouse

BACKBONE = b"w" * MIN_SHARED_FILE_BYTES


def publish_fit(seed, backbone=BACKBONE):
    """Return the fit, and the path of its backbone."""
    warehouse = Warehouse()
    identity = FitIdentity(
        category="washer",
        model="toy",
        seed=seed,
        implementation={},
        fitting="attested",
        fit_images="",
        held_out_images="",
    )
    with open_fit_transaction(warehouse, identity) as transaction:
        (transaction.directory / "model").mkdir()
        (transaction.directory / "model/backbone.bin").write_bytes(backbone)
        transaction.publish_fit()
    fit = warehouse.get_fit(identity.id)
    return fit, fit.directory / "model/backbone.bin"


def retire_fit(fit):
    Warehouse().record_decision(
        Decision(kind="retirement", run_id=fit.id[::-1], fit_id=fit.id, decided_at=get_utc_now())
    )


def test_only_identical_files_are_shared():
    _, first_file = publish_fit(1)
    other_fit, other_file = publish_fit(2, BACKBONE[:-1] + b"x")
    same_fit, same_file = publish_fit(3)
    assert same_file.samefile(first_file)
    assert other_file.stat().st_nlink == 1
    assert same_fit.is_intact() and other_fit.is_intact()


def test_new_fit_does_not_inherit_a_corrupt_file():
    first_fit, first_file = publish_fit(1)
    first_file.write_bytes(b"x" + BACKBONE[1:])
    second_fit, _ = publish_fit(2)
    assert second_fit.is_intact() and not first_fit.is_intact()


def test_fit_keeps_its_copy_without_hard_links(monkeypatch):
    def refuse_link(*arguments):
        raise PermissionError

    publish_fit(1)
    monkeypatch.setattr(os, "link", refuse_link)
    fit, file = publish_fit(2)
    assert fit.is_intact() and file.stat().st_nlink == 1


def test_new_link_does_not_reload_earlier_fits_into_the_snapshot():
    fit, file = publish_fit(1)
    stamps = WarehouseState.from_warehouse(Warehouse()).stamps[fit.id]
    publish_fit(2)
    assert WarehouseState.from_warehouse(Warehouse()).stamps[fit.id] == stamps
    file.rename(file.with_name("renamed.bin"))
    assert WarehouseState.from_warehouse(Warehouse()).stamps[fit.id] != stamps


@pytest.mark.parametrize(("retired_count", "expected_bytes"), [(1, 0), (2, len(BACKBONE))])
def test_prune_counts_a_shared_file_once_and_only_if_it_is_freed(retired_count, expected_bytes, monkeypatch):
    monkeypatch.setattr(pruning, "refresh_snapshot", lambda warehouse: None)
    fits = [publish_fit(seed)[0] for seed in (1, 2)]
    for fit in fits[:retired_count]:
        retire_fit(fit)
    assert fairad.prune(dry_run=True).byte_count == expected_bytes
    result = fairad.prune(yes=True)
    assert (result.file_count, result.byte_count) == (retired_count, expected_bytes)
    assert [fit.is_intact() for fit in fits] == [False, retired_count == 1]


def test_merge_shares_files_between_its_copies_but_not_with_the_source():
    fits = [publish_fit(seed)[0] for seed in (1, 2)]
    source = Warehouse(shutil.copytree(Warehouse().root, "source"))
    merged = Warehouse("merged")
    MergePlan.from_inventories(Inventory.from_warehouse(source), Inventory.from_warehouse(merged)).execute_merge()
    for warehouse, expected_count in ((source, 1), (merged, 2)):
        files = [warehouse.get_fit(fit.id).directory / "model/backbone.bin" for fit in fits]
        assert [file.stat().st_nlink for file in files] == [expected_count] * 2
