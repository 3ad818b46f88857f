"""Small synthetic datasets for the class-split and classification studies."""

import csv

import numpy as np
from PIL import Image

CLASSIFICATION_PROTOCOL = {
    "min_class": 15,
    "min_narrower_class": 8,
    "group_cap": 4,
    "duplicate_cosine": 0.999,
    "target_accuracy": 0.8,
    "train_folds": 2,
    "validation_folds": 1,
    "test_folds": 1,
    "collection_min_train": 5,
    "collection_min_test": 3,
}
CLASSIFICATION_OPTIONS = {
    "label": "colour",
    "period": "from,to",
    "collection": "museum",
    "settings": {"protocol": CLASSIFICATION_PROTOCOL, "dinov2.size": "small", "columns.narrower": "shade"},
}
SMALL_VAE_SETTINGS = {"vae": {"steps": 40, "width": 32, "latent": 4}}


def generate_blob_dataset(file):
    """Write four slightly overlapping classes of 8×8 images to the `.npz` `file`."""
    rng = np.random.default_rng(0)
    labels = np.arange(240) % 4
    class_means = rng.normal(128, 12, (4, 8, 8))
    noise = rng.normal(0, 25, (240, 8, 8))
    images = np.clip(class_means[labels] + noise, 0, 255).astype(np.uint8)
    np.savez(file, x_train=images[:160], y_train=labels[:160], x_test=images[160:], y_test=labels[160:])
    return file


def generate_catalog_dataset(directory):
    """Write 72 images by 33 artists, and return their table, which also has one exact duplicate.

    The label determines the dominant color channel. The first artist has 8 images, which exceeds `group_cap`.
    """
    directory.mkdir(exist_ok=True)
    rng = np.random.default_rng(0)
    rows = []
    for index in range(72):
        artist_id = max(index // 2 - 3, 0)
        label = "rare" if index % 12 == 11 else ("red", "blue")[artist_id % 2]
        colors = rng.integers(0, 256, (3 + index % 5, 3 + index % 7, 3))
        colors[..., 0 if label == "red" else 2] |= 128
        pixels = colors.astype(np.uint8).repeat(8, axis=0).repeat(8, axis=1)
        Image.fromarray(pixels).save(directory / f"{index}.png")
        first_year = 1500 + 100 * (artist_id % 4 // 2) + index
        spans_two_periods = index % 9 == 0
        rows.append(
            {
                "id": f"r{index:02}",
                "image": f"{index}.png",
                "colour": label,
                "artist": f"Hand {artist_id}",
                "shade": ("light", "dark")[index % 2],
                "from": first_year,
                "to": first_year + 120 if spans_two_periods else first_year,
                "museum": "AB"[artist_id // 4 % 2],
            }
        )
    rows.append(rows[10] | {"id": "zz-copy"})
    records_file = directory / "records.csv"
    with records_file.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return records_file
