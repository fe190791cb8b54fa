"""remove(): a routed model without one of its experts."""

import re
from pathlib import Path

from mediator_hf.checkpoints import meta_model
from mediator_hf.checkpoints.layout import ParameterLayout
from mediator_hf.options import BASE_NAME, READ_BY
from mediator_hf.repository.edit import RepositoryEdit
from mediator_hf.repository.report import Report
from mediator_hf.repository.staging import check_destination, check_free_disk, staged
from mediator_hf.repository.tensors import MergedTensors
from mediator_hf.routing.editing import drop_row
from mediator_hf.runtime.errors import OptionError, RepositoryError
from mediator_hf.validation import choice

# Their centre is the base, whatever the experts were.
BASE_CENTRED = ("lossless", "lora")


def remove(model: str | Path, *, expert: str, out: str | Path, overwrite: bool = False) -> Report:
    """Write to `out` a copy of `model` without `expert`. The others' weights stay as they are."""
    stored = MergedTensors(model)
    _check_can_remove(stored, expert)
    check_destination(out, [stored.folder], overwrite)
    check_free_disk(out, stored.weight_bytes)
    revision, router = RepositoryEdit(stored), stored.router()
    revision.delete(expert)
    if revision.config.fallback == expert:
        revision.config.fallback = revision.config.expert_names[0]
    if router is not None:
        classes, member = router.settings["classes"], stored.config.expert_names.index(expert)
        drop_row(router, classes.index(member))
        router.settings = router.settings | {"classes": revision.renumbered(classes)}
    _forget(revision, expert)
    with staged(out, overwrite) as folder:
        return revision.write(folder, router)


def _check_can_remove(stored: MergedTensors, name: str) -> None:
    if not stored.merged.is_routed:
        raise RepositoryError(
            f"{stored.name} was merged with the recipe '{stored.report.recipe}', which does not "
            "keep the experts apart; merge the others again"
        )
    config, experts = stored.config, [expert.name for expert in stored.report.experts]
    # The other recipes never fall back, and name their first expert only because one must be named.
    if name == config.fallback and stored.report.recipe in READ_BY["fallback"]:
        raise OptionError(
            f"{name} is the fallback, which answers the prompts that are unlike any expert's, so "
            "it cannot be removed; merge again with another --fallback"
        )
    if name not in experts:
        raise OptionError(f"expert: {choice(name, experts)}")
    if len(experts) == 1 or (config.router and len(config.router["classes"]) == 1):
        raise OptionError(
            f"{name} is the last expert that a prompt can be routed to, so it cannot be removed; "
            "`mediator export` writes a single model"
        )


def _forget(revision: RepositoryEdit, name: str) -> None:
    """Take the expert out of the report, the recipe and the chat templates."""
    stored, report, recipe = revision.stored, revision.report, revision.recipe
    [entry] = (expert for expert in report.experts if expert.name == name)
    if "budget" in recipe:
        recipe["budget"] = float(f"{recipe['budget'] * (1 - 1 / len(report.experts)):.6g}")
    report.experts.remove(entry)
    for by_name in (recipe["experts"], recipe.get("prompts", {}), revision.templates):
        by_name.pop(name, None)
    if recipe.get("chat_template_from") == name:
        del recipe["chat_template_from"]
    layout = ParameterLayout.of(meta_model(stored.config.text_config))
    for layer, tensors in zip(report.layers, layout.layers, strict=False):
        deltas = (stored.delta(name, tensor) for tensor in tensors)
        layer.bytes -= sum(delta.nbytes for delta in deltas if delta is not None)
    own = re.escape(name)
    about_it = rf"{own} has a fidelity|the prompts of ({own} and \S+|\S+ and {own}) are"
    report.warnings = [text for text in report.warnings if not re.match(about_it, text)]
    # The note on chat templates lists other experts too, so it would be half true.
    about_it = rf"((The adapter|The tokenizer of|For the fidelity of) )?{own},? "
    about_it += rf"|Kept the chat template .* used by (\S+, )*{own}[,;]"
    report.notes = [text for text in report.notes if not re.match(about_it, text)]

    report.notes.append(f"{name} was removed. The conflicts were measured while it was there.")
    if report.router:
        report.router.confusion.pop(name, None)
        report.notes[-1] += " So were the router's figures."
    if report.recipe not in BASE_CENTRED and recipe.get("centre") != BASE_NAME:
        licence = f" (licence: {entry.license})" if entry.license else ""
        report.notes.append(f"The centre may still hold a share of the weights of {name}{licence}.")
