import math
from pathlib import Path

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

import fairad
from fairad.data.manifest import Category, Sample
from fairad.data.splitters.base import SplitInput
from fairad.data.splitters.few_shot import FewShotSplitter
from fairad.data.splitters.group_kfold import GroupKFoldSplitter
from fairad.data.splitters.holdout import HoldoutSplitter
from fairad.data.splitters.multi_class import MultiClassSplitter, pool_categories
from fairad.data.splitters.unseen import UnseenSplitter
from fairad.leakage.groups import find_connected_components, group_by_pixel_hash
from fairad_schemas.digests import compute_text_digest
from fairad_schemas.metadata import SeenImage
from fairad_schemas.protocols import InspectionProtocol
from helpers import require_real_data


@st.composite
def generate_samples(draw):
    has_predefined_split = draw(st.booleans())
    samples = []
    for path in draw(st.lists(st.text("abé/ 1", min_size=1, max_size=6), min_size=4, max_size=40, unique=True)):
        is_anomaly = draw(st.integers(0, 4)) == 0
        split = None
        if has_predefined_split:
            split = "test" if is_anomaly else draw(st.sampled_from(["train", "train", "test"]))
        samples.append(Sample(path, Path(path), is_anomaly, split, group=draw(st.none() | st.sampled_from("uvwxyz"))))
    return samples


def create_category(samples, name="washer"):
    return Category(name, "dataset", "folders", Path(), list(samples))


def create_split_input(category, seed=42):
    pixel_hashes = {sample.path: compute_text_digest(sample.path) for sample in category.samples}
    groups = group_by_pixel_hash(category.samples, list(pixel_hashes.values()))
    return SplitInput(category, groups, pixel_hashes, InspectionProtocol(split_seed=seed))


def split_samples(splitter, samples, seed=42):
    return splitter.split(create_split_input(create_category(samples), seed))


@given(generate_samples(), st.randoms(), st.integers(0, 99))
def test_holdout_split_is_deterministic_disjoint_and_exhaustive(samples, random, seed):
    result = split_samples(HoldoutSplitter(), samples, seed)
    split = result.split
    samples_by_path = {sample.path: sample for sample in samples}
    assert split_samples(HoldoutSplitter(), random.sample(samples, len(samples)), seed).split == split
    assert sorted([*split.fit, *split.validation, *split.test, *result.leaks]) == sorted(samples_by_path)
    assert not any(samples_by_path[path].is_anomaly for path in (*split.fit, *split.validation))
    fit_groups, validation_groups, test_groups = (
        {samples_by_path[path].group or (path,) for path in paths} for paths in split.partitions.values()
    )
    assert not (fit_groups & validation_groups or fit_groups & test_groups or validation_groups & test_groups)
    assert len(validation_groups) == math.ceil(0.15 * len(fit_groups | validation_groups))
    if samples[0].split:
        assert split.test == sorted(sample.path for sample in samples if sample.split == "test")


@given(st.lists(st.tuples(st.sampled_from("abcdefgh"), st.integers(0, 6))), st.randoms())
def test_connected_components_are_transitive_and_order_independent(links, random):
    members = list("abcdefgh")
    reachable = {member: {member} for member in members}
    for _ in members:
        for member, key in links:
            reachable[member] |= set().union(*(reachable[other] for other, other_key in links if other_key == key))
    shuffled = random.sample(members, len(members))
    components = find_connected_components(shuffled, random.sample(links, len(links)))
    assert components == [min(reachable[member]) for member in shuffled]


@pytest.mark.real_data
def test_bottle_split_matches_reference(tmp_path):
    partitions = fairad.split(require_real_data("mvtec"), categories="bottle", out=tmp_path / "lists")
    assert partitions["images"].to_pylist() == [177, 32, 83]
    assert partitions["digest"].to_pylist() == [
        "363794b46ec13452f5f7ad0b73a1d680d6a579e88180e3cb336d1dadb0059b92",
        "51f65404935b9dba313c23349ec24ef7d75064acc08910b00541ccc52f2d0aac",
        "4dea2c8f300cb9d1f2b6c3d612d4b028576e68c7c67cfdc98315a2facc7408cf",
    ]
    assert (tmp_path / "lists/bottle/fit.txt").read_text().startswith("train/good/101.png\n")


@pytest.mark.real_data
def test_each_magnetic_tile_stays_in_one_partition(tmp_path):
    table = require_real_data("magnetic_tile/images.csv")
    fairad.split(table, out=tmp_path / "lists")
    tile_ids = {line.split(",")[0]: line.split(",")[-1] for line in table.read_text().splitlines()}
    partitions = [{tile_ids[path] for path in file.read_text().split()} for file in tmp_path.glob("lists/*/*.txt")]
    assert sum(map(len, partitions)) == len(set().union(*partitions)) == 40


@given(generate_samples(), st.integers(1, 8), st.integers(0, 99), st.randoms())
def test_few_shot_samples_are_nested_and_keep_other_partitions(samples, shot_count, seed, random):
    full_split = split_samples(HoldoutSplitter(), samples).split
    assume(full_split.fit)
    shot_count = min(shot_count, len(full_split.fit))
    splitter = FewShotSplitter(HoldoutSplitter(), shot_count, seed)
    split = split_samples(splitter, samples).split
    largest_split = split_samples(FewShotSplitter(HoldoutSplitter(), len(full_split.fit), seed), samples).split
    assert (split.validation, split.test) == (full_split.validation, full_split.test)
    assert len(split.fit) == shot_count
    assert split.fit == largest_split.fit[:shot_count]
    assert sorted(split.fit + split.spare) == sorted(full_split.fit)
    assert split_samples(splitter, random.sample(samples, len(samples))).split == split
    with pytest.raises(fairad.InputError, match="exceeds"):
        split_samples(FewShotSplitter(HoldoutSplitter(), len(full_split.fit) + 1, seed), samples)


@given(st.lists(generate_samples(), min_size=2, max_size=3))
def test_multi_class_split_shares_fit_order_and_excludes_test_images(sample_lists):
    categories = [create_category(samples, f"category {index}") for index, samples in enumerate(sample_lists)]
    base_results = {category.name: HoldoutSplitter().split(create_split_input(category)) for category in categories}
    splitter = MultiClassSplitter(HoldoutSplitter(), base_results)
    splits = {
        name: splitter.split(create_split_input(pool_categories(categories, name))).split for name in base_results
    }
    fit_paths = [f"{name}/{path}" for name, result in base_results.items() for path in result.split.fit]
    assert len({(tuple(split.fit), tuple(split.validation)) for split in splits.values()}) == 1
    for name, split in splits.items():
        assert split.test == [f"{name}/{path}" for path in base_results[name].split.test]
        assert split.fit == sorted(fit_paths, key=compute_text_digest)
        assert not set(split.test) & {*split.fit, *split.validation}


@given(generate_samples(), st.integers(2, 6))
def test_group_folds_partition_images_and_keep_groups_whole(samples, fold_count):
    data = create_split_input(create_category(samples))
    split = GroupKFoldSplitter(fold_count).split(data).split
    fold_groups = [{data.groups[path] for path in fold} for fold in split.folds]
    group_count = len(set(data.groups.values()))
    assert sorted(path for fold in split.folds for path in fold) == split.fit == sorted(data.groups)
    assert sum(map(len, fold_groups)) == group_count
    assert len(split.folds) == min(fold_count, group_count)
    assert all(split.folds)


def test_unseen_split_excludes_whole_groups_of_seen_images():
    groups = {"copy": "first", "view of copy": "first", "named": "second", "new": "third"}
    samples = [Sample(path, Path(path), is_anomaly=False, group=group) for path, group in groups.items()]
    seen_images = {
        SeenImage(pixel_sha256=compute_text_digest("copy"), given_group=None),
        SeenImage(pixel_sha256=compute_text_digest("absent"), given_group="second"),
    }
    result = split_samples(UnseenSplitter(frozenset(seen_images)), samples)
    assert result.split.test == ["new"]
    assert result.leaks == {"copy": "copy", "view of copy": "copy", "named": "named"}
    assert result.protocol.name.startswith("fair-eval-v1+frozen+seen-")
