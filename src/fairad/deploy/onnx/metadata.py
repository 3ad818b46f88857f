"""What `model.onnx` says about itself to line software."""

from typing import Literal

from fairad_schemas.identity import FrozenRecord


class OnnxMetadata(FrozenRecord):
    """The file's `metadata_props`. The graph is built from the same record, so the two cannot disagree."""

    name: str = ""
    version: str = ""
    """Empty for a model without a name."""
    fit_id: str = ""
    threshold: float
    channel_order: Literal["RGB"] = "RGB"
    bit_depth: int
    """8 or 16: that of the images before their conversion to the input's type."""

    @property
    def is_16_bit(self) -> bool:
        return self.bit_depth == 16

    def to_properties(self) -> dict[str, str]:
        """`str` gives the shortest decimal that parses to the same float64."""
        return {key: str(value) for key, value in self.model_dump().items()}
