"""Small datasets on which a toy detector keeps its false positive rate, or rejects every normal image."""

import shutil
from dataclasses import dataclass
from pathlib import Path

from fairad.data.images import read_image
from fairad.data.synthetic import generate_synthetic_category
from helpers import save_image

MAX_FPR = 0.45
"""Cross-fitted scores and `matching` meet this limit at a target of 10% or 20%, and `shifted` refutes it."""


@dataclass(frozen=True)
class EvidenceDatasets:
    matching: Path
    shifted: Path


def generate_evidence_datasets(directory):
    options = {"train_count": 20, "count_per_defect_type": 1, "image_size": 64}
    matching = generate_synthetic_category(directory / "matching", normal_test_count=20, **options)
    shifted = generate_synthetic_category(directory / "shifted", normal_test_count=8, seed=1, **options)
    shutil.rmtree(shifted / "train")
    for file in shifted.glob("test/*/*.png"):
        save_image(file, 255 - read_image(file, file.name))
    return EvidenceDatasets(matching, shifted)
