"""The result of the near-duplicate audit of one category, as stored under `audits/`."""

from typing import Literal

from pydantic import Field

from fairad_schemas.identity import FrozenRecord


class AuditLink(FrozenRecord):
    """A pair of duplicate or near-duplicate images, by path."""

    first: str
    second: str
    kind: Literal["same bytes", "same pixels", "same frame", "same source", "same detail"]
    agreement: float


class AuditGroupMember(FrozenRecord):
    path: str
    partition: str
    """The partition to which `fairad run` assigns the image without the audit's groups."""
    is_anomaly: bool


class AuditGroup(FrozenRecord):
    name: str
    members: list[AuditGroupMember]

    @property
    def partitions(self) -> list[str]:
        return sorted({member.partition for member in self.members})

    @property
    def has_conflicting_labels(self) -> bool:
        return len({member.is_anomaly for member in self.members}) > 1

    @property
    def conflict_description(self) -> str:
        """Empty if the group has one partition and one label."""
        conflicts = []
        if len(self.partitions) > 1:
            conflicts.append(f"spans {' and '.join(self.partitions)}")
        if self.has_conflicting_labels:
            conflicts.append("carries two labels")
        return ", ".join(conflicts)


class CategoryAudit(FrozenRecord):
    category: str
    contents: str
    """A digest of the images' paths and hashes. A report uses it to look up the audit of a run's data."""
    images: int
    usual_agreement: float
    agreement_limit: float
    links: list[AuditLink]
    groups: list[AuditGroup]
    """The groups of two or more images, conflicting groups first."""
    content_hashes: dict[str, str] = Field(default_factory=dict)
    """The hash of each grouped image, by which the gate matches it after the dataset has changed. Empty in format 1."""
    image_hashes: list[str] = Field(default_factory=list)
    """The hash of every audited file, so that the audit also covers a subset of them. Empty in 0.2.0."""

    @property
    def conflicting_groups(self) -> list[AuditGroup]:
        return [group for group in self.groups if group.conflict_description]

    @property
    def linked_images(self) -> set[str]:
        return {path for link in self.links for path in (link.first, link.second)}
