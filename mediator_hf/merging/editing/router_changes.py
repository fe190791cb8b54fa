"""Put a changed router, and the prompt forms that go with it, into the edit of a repository."""

from collections.abc import Collection, Mapping, Sequence
from typing import cast

import torch

from mediator_hf.checkpoints import Checkpoint
from mediator_hf.job.context import Job
from mediator_hf.job.everyday import everyday_prompts
from mediator_hf.notes import Note
from mediator_hf.options import BASE_NAME
from mediator_hf.repository.edit import RepositoryEdit
from mediator_hf.repository.report.router_report import BY_EXPERT, WARNING_KINDS
from mediator_hf.repository.storage.tensors import MergedTensors, StoredRoute
from mediator_hf.routing.corrections import Correction
from mediator_hf.routing.editing import is_extendable
from mediator_hf.routing.fallback import PLUS, FallbackChoice
from mediator_hf.routing.fitting import FittedRouter, router_bytes
from mediator_hf.routing.forms import (
    Forms,
    commonest_plain_form,
    expert_forms,
    given_layout,
    in_words,
    refitted_form,
    replaced_form,
    supplied_chat_template,
)
from mediator_hf.routing.migration import trained_from
from mediator_hf.routing.topic_fitting import fit_topics
from mediator_hf.runtime.configuration_mediator import MediatorConfig
from mediator_hf.runtime.errors import RepositoryError
from mediator_hf.runtime.routers import Router, fallback_name
from mediator_hf.runtime.topic_router import TopicRouter
from mediator_hf.runtime.trained_router import TrainedRouter
from mediator_hf.runtime.wording import LISTED_NAMES, some

from .mixes import warn_of_changed_form


def refit_forms(edit: RepositoryEdit, job: Job) -> None:
    """Store every expert's form. One that is stored changes only by --template or --chat."""
    stored, found = _stored_forms(edit.config), expert_forms(job)
    forms = {
        name: refitted_form(form, found[name], given_layout(job.options, name))
        for name, form in stored.items()
    }
    if (base := forms.get(BASE_NAME)) and not base["chat"]:
        # The base borrows a form that the experts have, and not one that only these prompts show.
        forms[BASE_NAME] = stored[BASE_NAME] or commonest_plain_form(forms | {BASE_NAME: None})
    _store_forms(edit, job, forms)
    for name in (name for name in job.examples if name != BASE_NAME and name in forms):
        kept, shown = forms[name], found[name]
        if kept and shown and shown["wrapper"] not in (None, kept["wrapper"]):
            text = (
                f"{name} keeps its prompt form, although its new prompts are in another wrapper. "
                "`mediator refit --template` changes the form."
            )
            edit.report.add_notes(Note(text, "prompt_form", [name]))


def add_form(edit: RepositoryEdit, job: Job, name: str) -> None:
    """Store the form of the expert `name`, now that it has the job's weights."""
    forms, found = _stored_forms(edit.config), expert_forms(job)[name]
    forms[name] = replaced_form(forms[name], found, name in job.examples)
    _store_forms(edit, job, forms)


def _stored_forms(config: MediatorConfig) -> Forms:
    return {expert.name: expert.prompt_form for expert in config.experts}


def _store_forms(edit: RepositoryEdit, job: Job, forms: Forms) -> None:
    """Put the forms into the config, with a note for each that changes."""
    edit.report.drop_notes(lambda note: note.kind == "prompt_form")
    for name, old in _stored_forms(edit.config).items():
        new = forms[name]
        if new != old:
            edit.config.change_expert(name, prompt_form=new)
        if old and new and (old["chat"], old["wrapper"]) != (new["chat"], new["wrapper"]):
            same = in_words(old) == in_words(new)
            change = "its wrapper" if same else f"from {in_words(old)} to {in_words(new)}"
            text = f"The prompt form of {name} changed {change}."
            edit.report.add_notes(Note(text, "prompt_form", [name]))
            warn_of_changed_form(edit, name)
    edit.chat_template = supplied_chat_template(job.pool.tokenizer, forms)


def fallback_choice(
    edit: RepositoryEdit, device: torch.device, newcomers: Mapping[str, Checkpoint]
) -> FallbackChoice:
    """Compare the experts as the edit leaves them. Only what has changed is measured again."""
    original, config = edit.original, edit.config
    forms, earlier_forms = _stored_forms(config), _stored_forms(original.config)
    stored = {
        expert.name: StoredRoute(
            source=original,
            expert=expert.name,
            end_tokens=expert.end_tokens,
            unknown_tokens=expert.unknown_tokens,
        )
        for expert in config.experts
    }
    same = {name for name in forms.keys() - newcomers if forms[name] == earlier_forms[name]}
    known = edit.report.router.everyday_losses if edit.report.router else {}
    return FallbackChoice(
        config.text_config,
        original.tokenizer,
        device,
        {**stored, **newcomers},
        forms,
        config.fallback,
        replaceable=config.fallback_blend is not None,
        # A blend is asked in the fallback's form.
        losses={key: known[key] for key in known if {config.fallback, *key.split(PLUS)} <= same},
        is_tuned=config.fallback in config.mixes,
        new_topics=config.new_topics,
    )


def choose_fallback_again(edit: RepositoryEdit, choice: FallbackChoice) -> None:
    """Choose who answers for the fallback, after an edit that changes experts but fits no topic."""
    edit.config.fallback_blend = choice.blend()
    if (report := edit.report.router) is None:
        return
    report.everyday_losses = choice.losses
    if report.fallback not in (None, answering := fallback_name(edit.config)):
        report.fallback, report.off_topic, report.base_prompts = answering, {}, {}


def check_extendable(original: MergedTensors) -> None:
    """Refuse a further expert for a model whose router cannot learn one."""
    if original.config.router and not is_extendable(original.config.router):
        raise RepositoryError(
            f"{original.name} has the router of format 1, which would send a new expert few of its "
            "prompts; run `mediator refit` first"
        )


def extend_router(
    edit: RepositoryEdit,
    job: Job,
    router: Router | None,
    name: str,
    expert: Checkpoint,
    replaces: bool,
) -> tuple[Router | None, dict[str, list[str]]]:
    """Teach the router a new expert, unless that `replaces` one. Return it and the `stand_ins`."""
    if router is None:
        return None, {}
    choice = fallback_choice(edit, job.device, {name: expert})
    if replaces:
        if is_extendable(router.settings):
            choose_fallback_again(edit, choice)
        return router, {} if job.samples else {name: everyday_prompts()}
    fitted = change_topics(edit, job, router, choice)
    record_router(edit, fitted, [name], [name])
    return fitted.router, fitted.stand_ins


def change_topics(
    edit: RepositoryEdit,
    job: Job,
    extendable: Router,
    choice: FallbackChoice,
    corrections: Sequence[Correction] = (),
) -> FittedRouter:
    """Teach a router the job's prompts and descriptions, and the `corrections`."""
    notes = []
    if isinstance(extendable, TopicRouter):
        room = job.options.budget * job.pool.model_bytes + router_bytes(extendable.encoder)
        extendable = trained_from(extendable, room)
        text = (
            "The router of format 2 was turned into a trained one, so other routes may have "
            "changed too. Any figures from before the corrections are of the trained one."
        )
        notes.append(Note(text, "stale_figures"))
    router, earlier = cast(TrainedRouter, extendable), edit.report.router
    # An earlier release's examples were not checked for being typical.
    examples = earlier.examples if earlier and router.settings.get("redacted") else {}
    # A description that has been replaced must not live on as an example.
    lines = {topic.description for topic in router.topics if topic.name in job.options.describe}
    kept = {name: text for name, text in examples.items() if text not in lines}
    fitted = fit_topics(job, router, edit.original.centre, choice, kept, corrections)
    fitted.report.encoder = earlier.encoder if earlier else None
    fitted.notes += notes
    if len({topic.name for topic in router.topics} - {BASE_NAME}) > 1:
        # The encoder was left out when there was nothing to decide, and is missed from now on.
        unneeded = edit.report.find("router_unneeded")
        edit.report.drop_notes(unneeded.__contains__)
        edit.report.add_warnings(*unneeded)
    return fitted


def record_router(
    edit: RepositoryEdit, fitted: FittedRouter, changed: Sequence[str], prompted: Collection[str]
) -> None:
    """Put a router's figures into the report. Experts that were not `prompted` keep theirs."""
    report, new = edit.report, fitted.report
    earlier = report.router
    kept = [name for name in earlier.confusion if name not in prompted] if earlier else []
    if earlier:
        for field in BY_EXPERT:
            figures = {n: row for n, row in getattr(earlier, field).items() if n not in prompted}
            setattr(new, field, figures | getattr(new, field))
        if BASE_NAME not in prompted:
            new.base_prompts = earlier.base_prompts
    stale = {*WARNING_KINDS, "stale_figures", "no_router"}
    report.drop_notes(lambda note: note.kind in stale)
    report.router, edit.config.fallback_blend = new, fitted.fallback_blend
    # The earlier figures may count prompts that went to an expert which is gone.
    present = {*edit.config.topic_names}
    report.add_warnings(*(note for note in new.warnings() if {*note.experts} <= present))
    report.add_notes(*fitted.notes)
    if kept:
        text = (
            f"The held-out figures of {some(kept, LISTED_NAMES)} were measured before the change "
            f"to {some(changed, LISTED_NAMES)}; the model keeps no prompts to measure them again."
        )
        report.add_notes(Note(text, "stale_figures", changed))
