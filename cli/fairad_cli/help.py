"""Customize `--help`: an example for each command, and no type after a boolean flag."""

from typing import Any

from typer.core import TyperCommand, TyperGroup

EXAMPLES = {
    "fit": "fairad fit images --name washer --false-alarms 2%",
    "test": "fairad test washer next-month",
    "diff": "fairad diff washer@1 washer@2 next-month",
    "update": "fairad update washer mistakes",
    "stress": "fairad stress washer --condition brightness",
    "export": "fairad export washer@2 --out model",
    "predict": "fairad predict model new-images --defects defects.csv",
    "models": "fairad models --format json",
    "demo": "fairad demo --out fairad-demo",
    "scan": "fairad scan parts --bad scratched",
    "run": "fairad run parts --model patchcore --model fusion",
    "audit": "fairad audit parts --out groups.csv",
    "download": "fairad download mvtec --category bottle",
    "validate": "fairad validate --max-false-alarms 2% --max-escapes 10%",
    "compare": "fairad compare --metric pixel_aupimo",
    "report": "fairad report --out report.html",
    "sql": 'fairad sql "SELECT model, image_auroc FROM summary"',
    "bundle": "fairad bundle --out results.zip",
    "review": 'fairad review 1a2b3c4d --by "line 3"',
    "retire": 'fairad retire washer@2 --why "the lens was dirty"',
    "merge": "fairad merge cluster/fairad-results",
    "prune": "fairad prune --dry-run",
    "class-split": "fairad class-split images --space dinov2",
    "classify": "fairad classify records.csv --label region",
    "split": "fairad split parts --out lists",
    "import": "fairad import parts --maps maps --name my-model",
}


class FairadCommand(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return _hide_flag_metavars(super().get_params(ctx))


class FairadGroup(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return _hide_flag_metavars(super().get_params(ctx))


def _hide_flag_metavars(parameters: list[Any]) -> list[Any]:
    for parameter in parameters:
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    return parameters
