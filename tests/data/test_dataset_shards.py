import numpy as np
import pytest

from fairad.data.layouts.dataset_shards import read_shards
from fairad_schemas.errors import InputError


def test_cifar_label_without_class_name_is_input_error(tmp_path):
    records = np.zeros((3, 1 + 3 * 32 * 32), np.uint8)
    records[:, 0] = [0, 1, 2]
    records.tofile(tmp_path / "data_batch_1.bin")
    (tmp_path / "batches.meta.txt").write_text("airplane\nautomobile\n")
    with pytest.raises(InputError, match=r"label 2, but batches\.meta\.txt has 2 names"):
        read_shards(tmp_path, "label")
