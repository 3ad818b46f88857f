"""The exceptions and warnings of the public API."""

from fairad_schemas.errors import FairadError, FairadWarning, InputError, RunError

__all__ = ["FairadError", "FairadWarning", "InputError", "RunError"]
