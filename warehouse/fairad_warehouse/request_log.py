"""The append-only log of run requests. Each command writes its own file, so commands never block each other."""

import uuid
from collections.abc import Iterable
from pathlib import Path

from pydantic import ValidationError

from fairad_schemas.errors import RunError
from fairad_schemas.metadata import RequestRecord, get_utc_now
from fairad_warehouse.files import flush_to_disk, list_visible_entries, translate_write_errors, write_text_atomically


class RequestLog:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._output_file = self._create_file_path()

    def append_request(self, request: RequestRecord) -> None:
        with translate_write_errors(self._output_file):
            self._directory.mkdir(parents=True, exist_ok=True)
            with self._output_file.open("ab") as file:
                file.write(request.model_dump_json().encode() + b"\n")
            flush_to_disk(self._output_file)

    def import_requests(self, requests: Iterable[RequestRecord]) -> None:
        """Add all of `requests` or none, since a failure without its later success would fail the gate."""
        write_text_atomically(self._create_file_path(), "".join(f"{item.model_dump_json()}\n" for item in requests))

    def list_files(self) -> list[Path]:
        return [file for file in list_visible_entries(self._directory) if file.suffix == ".jsonl"]

    def read_requests(self) -> list[RequestRecord]:
        """Return all requests, oldest first. Ignore a last line without a newline, which a crash can leave."""
        requests = []
        for file in self.list_files():
            *lines, _incomplete_line = file.read_bytes().split(b"\n")
            try:
                requests += [RequestRecord.model_validate_json(line) for line in lines]
            except ValidationError as error:
                raise RunError(
                    f"The request log {file} is corrupt. Restore it, or move it out of the warehouse."
                ) from error
        return sorted(requests, key=lambda request: request.requested_at)

    def find_failures_by_prefix(self, prefix: str) -> list[RequestRecord]:
        """Return the failed requests whose run id starts with `prefix`. An empty prefix matches nothing."""
        failures = (request for request in self.read_requests() if request.status == "failed")
        return [request for request in failures if prefix and request.run_id.startswith(prefix)]

    def _create_file_path(self) -> Path:
        return self._directory / f"{get_utc_now():%Y%m%dT%H%M%S}-{uuid.uuid4().hex[:8]}.jsonl"
