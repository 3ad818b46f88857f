"""Generate the reference pages from the code. `make docs` runs this script.

In each page, the text above `MARKER` is written by hand, and the rest is replaced.
"""

import inspect
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import typer

import fairad
from fairad_cli.help import EXAMPLES
from fairad_cli.main import app
from fairad_schemas import protocols, settings
from fairad_schemas.tables.class_split import CLASS_SPLIT_TABLES
from fairad_schemas.tables.classification import CLASSIFICATION_TABLES
from fairad_schemas.tables.common import COMMON_TABLES, Metrics
from fairad_schemas.tables.fit import FIT_TABLES
from fairad_schemas.tables.history import HISTORY_TABLES
from fairad_schemas.tables.inspection import INSPECTION_TABLES, Parity
from fairad_warehouse.catalog import Catalog, open_catalog
from fairad_warehouse.descriptions import RelationDescription, describe_table, load_descriptions
from fairad_warehouse.store import Warehouse

DOCS_DIRECTORY = Path(__file__).parent
MARKER = "<!-- `make docs` generates the rest of this page. -->"
COMMANDS_BY_GUIDE = {
    "tutorial-photos.md": ("demo",),
    "first-model.md": ("fit", "test"),
    "updating.md": ("update",),
    "diff.md": ("diff",),
    "shipping.md": ("stress", "export", "predict"),
    "models.md": ("models", "retire"),
    "data.md": ("scan", "download"),
    "protocol.md": ("run", "review"),
    "groups.md": ("audit",),
    "gate.md": ("validate",),
    "statistics.md": ("compare", "report"),
    "tables.md": ("sql",),
    "bundles.md": ("bundle",),
    "merge.md": ("merge",),
    "prune.md": ("prune",),
    "class-split.md": ("class-split",),
    "classification.md": ("classify",),
    "detectors.md": ("split", "import"),
}
SETTINGS_SECTIONS = (
    # The class, its section in `--set`, its heading, and the page that explains it.
    (protocols.InspectionProtocol, "protocol", "Protocol of run, test, split and import", "protocol.md"),
    (protocols.CalibrationProtocol, "protocol", "Protocol of fit", "first-model.md"),
    (settings.FramingSettings, "MODEL", "Every detector", "detail.md"),
    (settings.PatchCoreSettings, "patchcore", "PatchCore", "protocol.md"),
    (settings.CaeSettings, "cae", "Convolutional autoencoder", "protocol.md"),
    (settings.FusionSettings, "fusion", "Fusion", "detail.md"),
    (settings.AnomalibSettings, "MODEL", "anomalib models", "detectors.md"),
    (settings.AuditSettings, "audit", "Audit", "groups.md"),
    (protocols.ClassSplitProtocol, "protocol", "Protocol of class-split", "class-split.md"),
    (settings.VaeSettings, "vae", "Variational autoencoder", "class-split.md"),
    (settings.Dinov2Settings, "dinov2", "DINOv2", "class-split.md"),
    (protocols.ClassificationProtocol, "protocol", "Protocol of classify", "classification.md"),
    (settings.ColumnSettings, "columns", "Columns of classify", "classification.md"),
)
CONSTRAINT_TEMPLATES = {
    "minimum": "≥ {}",
    "exclusiveMinimum": "> {}",
    "maximum": "≤ {}",
    "exclusiveMaximum": "< {}",
    "multipleOf": "a multiple of {}",
    "minItems": "length ≥ {}",
    "maxItems": "length ≤ {}",
    "pattern": "matching `{}`",
}
TABLES_BY_SECTION = {
    "Common tables": (*COMMON_TABLES, Metrics),
    "Inspection tables": INSPECTION_TABLES,
    "Fit tables": FIT_TABLES,
    "Model version tables": HISTORY_TABLES,
    "Class-split tables": CLASS_SPLIT_TABLES,
    "Classification tables": CLASSIFICATION_TABLES,
    "Export tables": (Parity,),
}


def render_commands() -> list[str]:
    group = typer.main.get_command(app)
    index_rows = [(f"[`{name}`](#fairad-{name})", command.help) for name, command in group.commands.items()]
    blocks = [render_table(("Command", "Description"), index_rows), "## Global options", render_parameters(group)]
    guides = {name: page for page, names in COMMANDS_BY_GUIDE.items() for name in names}
    for name, command in group.commands.items():
        function_name = command.callback.__name__
        required_parameters = [
            format_parameter(parameter)
            for parameter in command.params
            if parameter.required or parameter.param_type_name == "argument"
        ]
        blocks += [
            f"## fairad {name}",
            command.help,
            f"```text\n{' '.join(['fairad', name, *required_parameters, '[OPTIONS]'])}\n```",
            render_parameters(command),
            f"Example: `{EXAMPLES[name]}`",
            f"See {render_page_link(guides[name])}, and [`fairad.{function_name}`](python.md#fairad.{function_name}).",
        ]
    return blocks


def render_parameters(command: Any) -> str:
    rows = []
    for parameter in command.params:
        if not parameter.help:
            raise ValueError(f"The parameter {parameter.name} of `{command.name}` lacks a help text.")
        default = f" Default: `{parameter.default}`." if parameter.default else ""
        rows.append((f"`{format_parameter(parameter)}`", parameter.help + default))
    return render_table(("Parameter", "Description"), rows)


def format_parameter(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        text = parameter.metavar + ("..." if parameter.nargs == -1 else "")
        return text if parameter.required else f"[{text}]"
    if parameter.is_flag:
        return parameter.opts[0]
    return f"{parameter.opts[0]} {parameter.metavar or '{' + ','.join(parameter.type_descriptor.choices) + '}'}"


def render_python_api() -> list[str]:
    """Return an index, which can be read without the site, and a mkdocstrings directive for each public name."""
    names_by_section: dict[str, list[str]] = {"Functions": [], "Classes": [], "Exceptions and warnings": []}
    for name in sorted(fairad.__all__):
        names_by_section[get_api_section(getattr(fairad, name))].append(name)
    blocks = []
    for title, names in names_by_section.items():
        rows = [(f"[`{name}`](#fairad.{name})", get_summary(getattr(fairad, name))) for name in names]
        blocks += [f"## {title}", render_table(("Name", "Description"), rows)]
        blocks += [f"::: fairad.{name}" for name in names]
    return blocks


def get_api_section(member: object) -> str:
    if not inspect.isclass(member):
        return "Functions"
    return "Exceptions and warnings" if issubclass(member, Exception) else "Classes"


def get_summary(member: object) -> str:
    return " ".join(inspect.cleandoc(member.__doc__).partition("\n\n")[0].split())


def render_settings() -> list[str]:
    blocks = []
    for settings_class, section, title, page in SETTINGS_SECTIONS:
        derived_keys = (
            *getattr(settings_class, "DATA_DERIVED_PARAMETERS", ()),
            *getattr(settings_class, "COMMAND_DERIVED_PARAMETERS", ()),
        )
        rows = [
            (f"`{section}.{key}`", format_default(schema["default"]), format_accepted_values(schema))
            for key, schema in settings_class.model_json_schema()["properties"].items()
            if key not in derived_keys
        ]
        blocks += [
            f"## {title}",
            f"Explained in {render_page_link(page)}.",
            render_table(("Key", "Default", "Accepted values"), rows),
        ]
    return blocks


def format_default(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(f"`{item}`" for item in value)
    return "none" if value is None else f"`{str(value).lower()}`"


def format_accepted_values(schema: dict[str, Any]) -> str:
    """Describe a JSON Schema in words."""
    if "anyOf" in schema:
        return "; or ".join(format_accepted_values(option) for option in schema["anyOf"] if option["type"] != "null")
    if "enum" in schema or "const" in schema:
        return " or ".join(f"`{value}`" for value in schema.get("enum") or [schema["const"]])
    type_name = f"list of {schema['items']['type']}s" if "items" in schema else schema.get("format", schema["type"])
    constraints = [template.format(schema[key]) for key, template in CONSTRAINT_TEMPLATES.items() if key in schema]
    return ", ".join([type_name, *constraints])


def render_columns() -> list[str]:
    with (
        tempfile.TemporaryDirectory() as directory,
        open_catalog(Warehouse(directory), include_all_views=True) as empty_catalog,
    ):
        return render_relations(empty_catalog)


def render_relations(catalog: Catalog) -> list[str]:
    """`catalog` has all views, and supplies the order and the types of their columns."""
    views = [relation for _, relation in sorted(load_descriptions().items()) if relation.relation_type != "TABLE"]
    sections = {"Views": views}
    listed_tables = set()
    for title, tables in TABLES_BY_SECTION.items():
        sections[title] = [describe_table(table) for table in tables if table not in listed_tables]
        listed_tables.update(tables)
    catalog.create_table(Parity.get_table_name(), Parity.get_arrow_schema().empty_table())

    index_rows = [
        (title, ", ".join(f"[`{relation.name}`](#{relation.name})" for relation in relations))
        for title, relations in sections.items()
    ]
    blocks = [render_table(("Section", "Names"), index_rows)]
    for title, relations in sections.items():
        blocks += [f"## {title}", *(render_relation(catalog, relation) for relation in relations)]
    return blocks


def render_relation(catalog: Catalog, relation: RelationDescription) -> str:
    source = f"{relation.name}(NULL, NULL)" if relation.relation_type == "MACRO TABLE" else relation.name
    types = {row["column_name"]: row["column_type"] for row in catalog.query_rows(f"DESCRIBE FROM {source}")}
    described_names = {name for name, text in relation.columns.items() if text}
    if mismatched_names := sorted(described_names ^ types.keys()):
        raise ValueError(f"These columns of {relation.name} lack a description, or do not exist: {mismatched_names}.")
    if not relation.text:
        raise ValueError(f"{relation.name} lacks a description.")
    rows = [(f"`{name}`", column_type, relation.columns[name]) for name, column_type in types.items()]
    return f"### {relation.name}\n\n{relation.text}\n\n{render_table(('Column', 'Type', 'Description'), rows)}"


def render_table(header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    header_line, *lines = (
        "| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in (header, *rows)
    )
    return "\n".join([header_line, "|---" * len(header) + "|", *lines])


def render_page_link(page: str) -> str:
    title = (DOCS_DIRECTORY / page).read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")
    return f"[{title}]({page})"


RENDERERS_BY_PAGE: dict[str, Callable[[], list[str]]] = {
    "commands.md": render_commands,
    "python.md": render_python_api,
    "settings.md": render_settings,
    "columns.md": render_columns,
}


def render_page(page: str) -> str:
    introduction, _ = (DOCS_DIRECTORY / page).read_text(encoding="utf-8").split(MARKER)
    return "\n\n".join([introduction + MARKER, *RENDERERS_BY_PAGE[page]()]) + "\n"


if __name__ == "__main__":
    for page_name in RENDERERS_BY_PAGE:
        (DOCS_DIRECTORY / page_name).write_text(render_page(page_name), encoding="utf-8")
