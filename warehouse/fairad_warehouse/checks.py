"""Load the gate's checks and views. A check is one SQL file, whose header gives its invariant, reason and remedy."""

import re
from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import Literal

import pyarrow as pa
from pydantic import ValidationError

from fairad_schemas.errors import RunError
from fairad_schemas.identity import FrozenRecord

SQL_DIRECTORY = Path(__file__).with_name("sql")
_FINDING_COLUMNS = "(run_id, status, path, detail)"
_CREATE_VIEW_PATTERN = re.compile(r"^CREATE VIEW (\w+) AS\b", re.MULTILINE)


class Check(FrozenRecord):
    """A check's query and header. The header is validated strictly, so that a typo cannot disable a check."""

    check_id: str
    study: Literal[
        "inspection",
        "calibration",
        "inspection, calibration",
        "class_split",
        "classification",
        "any",
        "warehouse",
        "export",
    ]
    holds: str
    why: str
    fix: str
    query: str
    reads: Literal["its own run", "other runs"] = "its own run"
    """With `other runs`, a finding can change when a run, a request or a decision is added."""
    binds: Literal["every protocol", "the protocols that name it"] = "every protocol"

    @property
    def is_cross_run(self) -> bool:
        return self.reads == "other runs"

    def is_applicable(self, studies: Collection[str]) -> bool:
        return not {*studies, "any", "warehouse"}.isdisjoint(self.study.split(", "))


def read_check(file: Path) -> Check:
    query = file.read_text(encoding="utf-8")
    try:
        return Check.model_validate(_parse_header(query) | {"check_id": file.stem, "query": query})
    except ValidationError as error:
        messages = "; ".join(f"{detail['loc'][0]}: {detail['msg']}" for detail in error.errors())
        raise RunError(f"The header of the check {file} is invalid, so the gate cannot run. {messages}") from error


@cache
def load_checks() -> tuple[Check, ...]:
    return tuple(read_check(file) for file in sorted((SQL_DIRECTORY / "checks").glob("*.sql")))


def build_checks_table() -> pa.Table:
    return pa.Table.from_pylist([check.model_dump(exclude={"query", "reads"}) for check in load_checks()])


def build_check_views_sql() -> str:
    """Return a script that creates `live_findings`, which runs all checks, and one view per check.

    The view of a check omits the runs to which the check does not apply.
    """
    statements = [
        f"CREATE VIEW check_{check.check_id} AS FROM {_build_subquery(check)} WHERE run_id NOT IN "
        f"(SELECT run_id FROM published WHERE NOT binds_study('{check.study}', study));"
        for check in load_checks()
    ]
    statements.append(f"CREATE VIEW live_findings AS {_build_all_findings_query()};")
    return _enable_deferred_binding("\n".join(statements))


def build_findings_queries(studies: Collection[str], is_cross_run: bool) -> list[str]:
    """Return one query for each cross-run check, or for each single-run check, that applies to `studies`."""
    return [
        _build_findings_query(check)
        for check in load_checks()
        if check.is_applicable(studies) and check.is_cross_run == is_cross_run
    ]


def read_views_sql(pattern: str, studies: Collection[str]) -> str:
    """Concatenate the view files that match `pattern`. Include `NAME.STUDY.sql` only if STUDY is in `studies`."""
    scripts = []
    for file in sorted((SQL_DIRECTORY / "views").glob(pattern)):
        _, _, study = file.stem.partition(".")
        if not study or study in studies:
            scripts.append(file.read_text(encoding="utf-8"))
    return _enable_deferred_binding("\n".join(scripts))


def _build_all_findings_query() -> str:
    # Planning time is quadratic in the size of the plan. As a CTE, a view is planned once and not once per check.
    # The checks are inlined, since the views `check_*` cannot read the CTEs of their caller.
    script = "\n".join(file.read_text(encoding="utf-8") for file in sorted((SQL_DIRECTORY / "views").glob("0*.sql")))
    view_ctes = ", ".join(f"{name} AS (FROM main.{name})" for name in _CREATE_VIEW_PATTERN.findall(script))
    return f"WITH {view_ctes} " + " UNION ALL ".join(map(_build_findings_query, load_checks()))


def _build_findings_query(check: Check) -> str:
    return f"SELECT '{check.check_id}' AS check_id, * FROM {_build_subquery(check)}"


def _parse_header(query: str) -> dict[str, str]:
    """Parse the leading `-- key: value` lines."""
    header = {}
    for line in query.splitlines():
        if not line.startswith("--"):
            break
        key, _, value = line.removeprefix("-- ").partition(": ")
        header[key] = value
    return header


def _build_subquery(check: Check) -> str:
    return f"(\n{check.query}\n) AS finding {_FINDING_COLUMNS}"


def _enable_deferred_binding(script: str) -> str:
    """Have DuckDB bind each view in `script` when it is queried, and not also when it is created."""
    return _CREATE_VIEW_PATTERN.sub(r"CREATE VIEW \1 WITH (defer_binding = true) AS", script)
