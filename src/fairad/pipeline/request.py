"""The arguments that say which dataset a command reads, and how it may be split."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fairad.data.dataset import Dataset, DataSource
from fairad.leakage.groups_file import apply_groups_file
from fairad.runtime.arguments import PathLike, to_optional_path
from fairad.runtime.config import Overrides, get_section_keys, load_settings
from fairad_schemas.protocols import InspectionProtocol

type ScanCallback = Callable[[list[str]], object]


@dataclass(frozen=True)
class DataRequest:
    """The fields other than `source` are the parameters of `fairad.run` with the same names."""

    source: DataSource
    settings: Overrides = ()
    config: PathLike | None = None
    image_only: bool = False
    groups: PathLike | None = None
    unlinked: bool = False
    drop_leaks: bool = False
    own_data: bool = False
    on_scan: ScanCallback | None = None

    def load_dataset(self) -> Dataset:
        dataset = self.source.load_dataset()
        return apply_groups_file(dataset, Path(self.groups)) if self.groups else dataset

    def resolve_settings(
        self, sections: Mapping[str, Collection[str]] | None = None, ignored_sections: Collection[str] | None = None
    ) -> tuple[InspectionProtocol, dict[str, dict[str, Any]]]:
        """Return the protocol and the setting values by section.

        Args:
            sections: The keys of each section other than `protocol`.
            ignored_sections: Further sections that the config file may contain. None allows any.
        """
        section_keys = get_section_keys(protocol=InspectionProtocol) | dict(sections or {})
        values = load_settings(section_keys, to_optional_path(self.config), self.settings, ignored_sections)
        protocol = InspectionProtocol.from_overrides(
            values["protocol"], image_only=self.image_only, unlinked=self.unlinked
        )
        return protocol, values

    def report_scan(self, messages: list[str]) -> None:
        if self.on_scan:
            self.on_scan(messages)
