"""List the recipes without importing them, so that `mediator --help` needs no torch."""

import pkgutil
from typing import Any, NamedTuple


class RecipeRow(NamedTuple):
    """The location of a recipe's class, and its options beyond those that every recipe takes."""

    location: str
    options: tuple[str, ...] = ()


_CALIBRATED = ("calibration_tokens",)
_ROUTED = (*_CALIBRATED, "top_k", "temperature", "tune")
_BY_TOPIC = (*_ROUTED, "fallback", "describe", "router")

RECIPES = {
    "auto": RecipeRow(
        "recipes.auto:Auto", (*_BY_TOPIC, "budget", "fidelity", "centre", "target", "max_rank")
    ),
    "paper": RecipeRow("recipes.paper:Paper", (*_ROUTED, "fallback", "routed_layers", "density")),
    "lossless": RecipeRow("recipes.lossless:Lossless", _BY_TOPIC),
    "average": RecipeRow("baselines.average:Average"),
    "ties": RecipeRow("baselines.ties:Ties", ("density", "scale")),
    "pcb": RecipeRow("baselines.pcb:Pcb", (*_CALIBRATED, "density", "scale")),
    "adamerging": RecipeRow("baselines.adamerging:AdaMerging", (*_CALIBRATED, "steps", "scale")),
    "twin": RecipeRow("baselines.twin:Twin", (*_ROUTED, "scale", "rank")),
    "lora": RecipeRow("baselines.lora:Lora", (*_ROUTED, "rank")),
    "bitdelta": RecipeRow("baselines.bitdelta:BitDelta", (*_BY_TOPIC, "steps")),
    "btx": RecipeRow("baselines.btx:Btx", (*_CALIBRATED, "top_k", "steps")),
    "wemoe": RecipeRow("baselines.wemoe:Wemoe", (*_CALIBRATED, "steps", "scale")),
}

# This maps an option to the recipes that read it. Every recipe takes the options that are not here.
READ_BY = {
    option: tuple(name for name, row in RECIPES.items() if option in row.options)
    for row in RECIPES.values()
    for option in row.options
}


def recipe_class(name: str) -> Any:
    """Return the subclass of `recipes.recipe.Recipe` that a name stands for."""
    return pkgutil.resolve_name(f"{__package__}.{RECIPES[name].location}")
