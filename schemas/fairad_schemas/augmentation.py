"""The augmentation that a detector selected from its fit images."""

from fairad_schemas.identity import FrozenRecord


class AugmentationChoice(FrozenRecord):
    distance_ratios: dict[str, float]
    """For each augmentation that was tried: the leave-one-out distance with it, divided by that without it."""
    selected: tuple[str, ...] = ()
    """Plural nouns, such as `rotations`."""
    view_count: float = 1
    """The mean number of views of each fit image that were embedded, including the image itself."""
