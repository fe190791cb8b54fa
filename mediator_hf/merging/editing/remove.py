"""Take one expert, or one topic's mix, out of a routed model."""

from pathlib import Path

from mediator_hf.checkpoints import meta_model
from mediator_hf.checkpoints.model.layout import ParameterLayout
from mediator_hf.devices import CPU
from mediator_hf.merging.preflight import Preflight
from mediator_hf.notes import Note
from mediator_hf.options import BASE_NAME, CENTRES
from mediator_hf.recipe_table import READ_BY, RECIPES, recipe_class
from mediator_hf.recipes.recipe import Recipe
from mediator_hf.repository.edit import RepositoryEdit
from mediator_hf.repository.report.licences import licence_label
from mediator_hf.repository.report.report import Report
from mediator_hf.repository.storage.tensors import MergedTensors
from mediator_hf.routing.editing import drop_expert
from mediator_hf.runtime.errors import OptionError, RepositoryError
from mediator_hf.runtime.routers import Router
from mediator_hf.runtime.routes import TOPIC_PREFIX
from mediator_hf.validation import choice

from .mixes import drop_mix, drop_mixes_with, forget_router_figures
from .router_changes import choose_fallback_again, fallback_choice


def stored_recipe(original: MergedTensors) -> type[Recipe]:
    """Return the class of the recipe that a model was merged with."""
    if original.report.recipe not in RECIPES:
        raise RepositoryError(
            f"{original.name} was merged with the recipe {original.report.recipe!r}, which this "
            "version does not have. Upgrade mediator-hf."
        )
    return recipe_class(original.report.recipe)


def remove(
    model: str | Path,
    *,
    expert: str,
    out: str | Path,
    overwrite: bool = False,
    trust_remote_code: bool = False,
) -> Report:
    """Write to `out` a copy of `model` without `expert`. The others' weights stay as they are.

    The mixes that it was in go too. "topic:NAME" removes only that topic's mix.
    `trust_remote_code` is for a tokenizer with code of its own, which measuring the fallback runs.
    """
    original = MergedTensors(model, trust_remote_code)
    topic = _tuned_topic(original, expert)
    if topic is None:
        _check_can_remove(original, expert)
    preflight = Preflight(out, overwrite, merged=original.merged)
    preflight.require_disk(original.bytes_to_write(out))
    with preflight.writing(carries_weights=True) as folder:
        edit, router = RepositoryEdit(original), original.router()
        if topic is None:
            _drop_expert(edit, router, expert)
        else:
            drop_mix(edit, router, topic)
        if edit.config.fallback_blend is not None:
            choose_fallback_again(edit, fallback_choice(edit, CPU, {}))
        return edit.write(folder, router)


def _tuned_topic(original: MergedTensors, name: str) -> str | None:
    """Return the topic whose mix `name` stands for, or None if it stands for an expert."""
    if not original.merged.is_routed or not isinstance(name, str):
        return None
    config, topic = original.config, name.removeprefix(TOPIC_PREFIX)
    if topic != name and topic not in config.mixes:
        cause = choice(topic, config.mixes) if config.mixes else "the model has none"
        raise OptionError(f"only a tuned topic has a mix to remove; {cause}")
    return topic if topic != name or name in config.new_topics else None


def _drop_expert(edit: RepositoryEdit, router: Router | None, name: str) -> None:
    _check_is_not_last(edit.original, router, name)
    edit.delete(name)
    if edit.config.fallback == name:
        edit.config.fallback = edit.config.expert_names[0]
    drop_mixes_with(edit, router, name)
    if router is not None:
        drop_expert(router, name)
    _forget(edit, name)


def _check_can_remove(original: MergedTensors, name: str) -> None:
    if not original.merged.is_routed:
        raise RepositoryError(
            f"{original.name} was merged with the recipe '{original.report.recipe}', which does "
            "not keep the experts apart; merge the others again"
        )
    config, experts = original.config, [expert.name for expert in original.report.experts]
    # The other recipes never fall back, and name their first expert only because one must be named.
    if name == config.fallback and original.report.recipe in READ_BY["fallback"]:
        raise OptionError(
            f"{name} is the fallback, which answers the prompts that are unlike any expert's, so "
            "it cannot be removed; merge again with another --fallback"
        )
    if name not in experts:
        raise OptionError(f"expert: {choice(name, experts)}")


def _check_is_not_last(original: MergedTensors, router: Router | None, name: str) -> None:
    routed = {*router.experts} - {*original.config.new_topics} if router is not None else ()
    if 1 in (len(original.report.experts), len(routed)):
        raise OptionError(
            f"{name} is the last expert that a prompt can be routed to, so it cannot be removed; "
            "`mediator export` writes a single model"
        )


def average_share(report: Report, budget: float) -> float:
    """Return an expert's part of the budget, which leaves out the router's encoder."""
    encoder = report.router.encoder.bytes if report.router and report.router.encoder else 0
    return max(0.0, budget - encoder / report.model_bytes) / len(report.experts)


def forget_layer_bytes(edit: RepositoryEdit, name: str) -> None:
    """Subtract the bytes of an expert's original deltas from the report's layers."""
    layout = ParameterLayout.of(meta_model(edit.config.text_config))
    for layer, tensors in zip(edit.report.layers, layout.layers, strict=False):
        deltas = (edit.original.delta(name, tensor) for tensor in tensors)
        layer.bytes -= sum(delta.nbytes for delta in deltas if delta is not None)


def _forget(edit: RepositoryEdit, name: str) -> None:
    """Take the expert out of the report, the recipe and the chat templates."""
    original, report, recipe = edit.original, edit.report, edit.recipe
    [entry] = (expert for expert in report.experts if expert.name == name)
    if "budget" in recipe:
        left = recipe["budget"] - average_share(report, recipe["budget"])
        recipe["budget"] = float(f"{left:.6g}")
    report.experts.remove(entry)
    for by_name in (
        recipe["experts"],
        recipe.get("prompts", {}),
        recipe.get("describe", {}),
        edit.templates,
    ):
        by_name.pop(name, None)
    if parents := recipe.pop("adapter_base", None):
        recipe["adapter_base"] = dict(pair for pair in parents.items() if name not in pair)
    if recipe.get("chat_template_from") == name:
        del recipe["chat_template_from"]
    if recipe.get("centre") == name and name not in CENTRES:
        del recipe["centre"]
    forget_layer_bytes(edit, name)
    report.drop_notes(lambda note: name in note.experts)

    text = f"{name} was removed. The conflicts were measured while it was there."
    report.add_notes(Note(text, "removed", [name]))
    forget_router_figures(report, name)
    if not stored_recipe(original).centred_on_base and recipe.get("centre") != BASE_NAME:
        licence = f" (licence: {label})" if (label := licence_label(entry)) else ""
        text = f"The centre may still hold a share of the weights of {name}{licence}."
        report.add_notes(Note(text, "left_in_centre", [name]))
    else:
        edit.licences.drop(entry, [report.base, *report.experts])
