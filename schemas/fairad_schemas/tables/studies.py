"""The tables of each study. A run has every table of its study, though some may be empty."""

from fairad_schemas.tables.base import Table
from fairad_schemas.tables.class_split import CLASS_SPLIT_TABLES
from fairad_schemas.tables.classification import CLASSIFICATION_TABLES
from fairad_schemas.tables.common import COMMON_TABLES
from fairad_schemas.tables.fit import FIT_TABLES
from fairad_schemas.tables.inspection import CALIBRATION_TABLES, INSPECTION_TABLES

STUDY_TABLES: dict[str, tuple[type[Table], ...]] = {
    "inspection": (*COMMON_TABLES, *INSPECTION_TABLES),
    "calibration": (*COMMON_TABLES, *CALIBRATION_TABLES),
    "class_split": (*COMMON_TABLES, *CLASS_SPLIT_TABLES),
    "classification": (*COMMON_TABLES, *CLASSIFICATION_TABLES),
}


def get_run_and_fit_tables(study: str) -> tuple[type[Table], ...]:
    if study in ("inspection", "calibration"):
        return (*STUDY_TABLES[study], *FIT_TABLES)
    return STUDY_TABLES[study]
