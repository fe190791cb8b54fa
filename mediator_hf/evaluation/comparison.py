"""Build several recipes from the same inputs, and score them on the same rows."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from mediator_hf.devices import BEST
from mediator_hf.merging.input_checks import checked_metadata
from mediator_hf.options import BASE_NAME, MergeOptions, load_options
from mediator_hf.prompts import PromptSource
from mediator_hf.recipe_table import READ_BY, RECIPES
from mediator_hf.runtime.errors import OptionError
from mediator_hf.validation import choice, user_path, validated

from .evaluator import Evaluator
from .models import locate_model
from .result_cache import ResultCache, write_json
from .settings import Settings, load_settings
from .tables import Comparison

DEFAULT_RECIPES = ("auto", "paper", "average", "ties")
RESULT_FILE = "comparison.json"


def _options_by_recipe(
    common: MergeOptions, recipes: Sequence[str], special: dict[str, Any]
) -> dict[str, dict[str, Any]]:
    """Return each recipe's options. It gets only those `special` ones that it reads."""
    if unknown := [recipe for recipe in recipes if recipe not in RECIPES]:
        raise OptionError(f"recipes: {choice(unknown[0], RECIPES)}")
    by_recipe = {
        recipe: common.for_recipe(recipe)
        | {key: value for key, value in special.items() if recipe in READ_BY[key]}
        for recipe in recipes
    }
    for options in by_recipe.values():
        load_options(**options)
    for key in special:
        if not set(recipes) & set(READ_BY[key]):
            raise OptionError(
                f"{key}: no chosen recipe reads it; it is for {', '.join(READ_BY[key])}"
            )
    return by_recipe


def compare(
    recipe_file: str | Path | None = None,
    *,
    work: str | Path,
    tasks: Mapping[str, Any],
    recipes: Sequence[str] = DEFAULT_RECIPES,
    others: Mapping[str, str] | None = None,
    **options: Any,
) -> Comparison:
    """Merge by each recipe into `work`, and score the results, the base, the experts and `others`.

    `options` are those of `merge` and of `evaluate`. Whatever `work` already holds is reused.
    """
    given = {key: value for key, value in options.items() if value is not None}
    scoring_only = Settings.model_fields.keys() - MergeOptions.model_fields.keys()
    scoring = {key: given.pop(key) for key in scoring_only & given.keys()}
    special = {key: given.pop(key) for key in READ_BY if key in given}
    if "recipe" in given or "route" in scoring or not recipes:
        raise OptionError("compare takes one or more --recipes, and neither --recipe nor --route")
    common = load_options(recipe_file, **given)
    by_recipe = _options_by_recipe(common, recipes, special)
    names = [BASE_NAME, *common.experts, *(others or {}), *by_recipe]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise OptionError(f"two rows of the table would be named {repeated[0]!r}")
    for location in (others or {}).values():
        locate_model(str(location)).weight_files()
    calibrated = set(recipes) & set(READ_BY["calibration_tokens"])
    if special.get("describe") or common.describe:
        calibrated -= set(READ_BY["describe"])
    if not common.load_prompts() and calibrated:
        raise OptionError(f"comparing {', '.join(sorted(calibrated))} needs the experts' --prompts")
    checked = [checked_metadata(load_options(**chosen)) for chosen in by_recipe.values()]
    base, work = common.base or checked[0].base_source, user_path(work)
    layout = common.model_copy(update={"split": None})
    settings = load_settings(
        tasks={name: validated(PromptSource, t).with_defaults(layout) for name, t in tasks.items()},
        experts={name: model for name, model in common.experts.items() if name in tasks},
        adapter_base={
            name: common.experts.get(parent, parent) for name, parent in common.adapter_base.items()
        },
        base=base,
        **common.model_dump(include={"seed", "trust_remote_code"}),
        # Scoring holds whole models, so it takes a GPU only when told to.
        **({} if common.device == BEST else {"device": common.device}),
        **scoring,
    )
    evaluator = Evaluator(settings, Path(settings.cache or work / "references"))
    cache, comparison = ResultCache(work, base), Comparison(models={}, leader=recipes[0])
    write_json(work / RESULT_FILE, comparison)
    ready = {BASE_NAME: base, **common.experts, **(others or {})}
    for name in (progress := tqdm(names, disable=None)):
        progress.set_description(name)
        model = ready[name] if name in ready else cache.build(**by_recipe[name])
        comparison.models[name] = cache.measure(evaluator, model)
        write_json(work / RESULT_FILE, comparison)
    return comparison
