"""`fairad.models`: list the models that `fit` and `update` have made."""

import pyarrow as pa

from fairad.api.sql import sql
from fairad.runtime.arguments import PathLike


def models(*, warehouse: PathLike | None = None) -> pa.Table:
    """List each version of each named model, and then the fits that have no name.

    Args:
        warehouse: The results directory, or a bundle. Default: `$FAIRAD_WAREHOUSE`, or `fairad-results`.

    Returns:
        The view `models`. `status` is `active` for the version that the name alone refers to, or else `previous`,
        `retired`, `failed` (the gate) or `unnamed`. `false_alarm_rate` and `escape_rate` are from the latest test.

    Raises:
        InputError: If the warehouse does not exist.
    """
    return sql("FROM models", warehouse=warehouse)
