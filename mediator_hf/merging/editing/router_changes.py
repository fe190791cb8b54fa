"""Puts a changed router, and the prompt forms that go with it, into a repository's edit."""

from collections.abc import Collection, Mapping

import torch

from mediator_hf.checkpoints import Checkpoint
from mediator_hf.job.context import Job
from mediator_hf.notes import Note
from mediator_hf.options import BASE_NAME
from mediator_hf.repository.edit import RepositoryEdit
from mediator_hf.repository.report.router_report import WARNING_KINDS
from mediator_hf.repository.storage.tensors import StoredRoute
from mediator_hf.routing.fallback import PLUS, FallbackChoice
from mediator_hf.routing.fitting import FittedRouter
from mediator_hf.routing.forms import (
    Forms,
    commonest_plain_form,
    given_layout,
    in_words,
    member_forms,
    refitted_form,
    replaced_form,
    supplied_chat_template,
)
from mediator_hf.routing.overlap import alike_pairs
from mediator_hf.routing.topic_fitting import fit_topics
from mediator_hf.runtime.topic_router import TopicRouter
from mediator_hf.runtime.topic_routing import fallback_name


def refit_forms(edit: RepositoryEdit, job: Job) -> None:
    """Store every member's form. One that is stored changes only by --template or --chat."""
    stored, found = _stored_forms(edit), member_forms(job)
    forms = {
        name: refitted_form(own, found[name], given_layout(job.options, name))
        for name, own in stored.items()
    }
    if BASE_NAME in forms and (base := forms[BASE_NAME]) and not base["chat"]:
        # It borrows a form that the experts have, and not one that only these prompts show.
        forms[BASE_NAME] = stored[BASE_NAME] or commonest_plain_form(forms | {BASE_NAME: None})
    _store_forms(edit, job, forms)
    for name in (own for own in job.examples if own != BASE_NAME):
        kept, shown = forms[name], found[name]
        if kept and shown and shown["wrapper"] not in (None, kept["wrapper"]):
            text = (
                f"{name} keeps its prompt form, although its new prompts are in another wrapper. "
                "`mediator refit --template` changes the form."
            )
            edit.report.notes.append(Note(text, "prompt_form", [name]))


def add_form(edit: RepositoryEdit, job: Job, name: str) -> None:
    """Store the form of `name`, now that it has the job's weights."""
    forms, found = _stored_forms(edit), member_forms(job)[name]
    forms[name] = replaced_form(forms[name], found, name in job.examples)
    _store_forms(edit, job, forms)


def _stored_forms(edit: RepositoryEdit) -> Forms:
    return dict(zip(edit.config.expert_names, edit.config.prompt_forms, strict=True))


def _store_forms(edit: RepositoryEdit, job: Job, forms: Forms) -> None:
    edit.report.drop_notes(lambda note: note.kind == "prompt_form")
    for name, old in _stored_forms(edit).items():
        if (
            old
            and (new := forms[name])
            and (old["chat"], old["wrapper"]) != (new["chat"], new["wrapper"])
        ):
            same = in_words(old) == in_words(new)
            change = "its wrapper" if same else f"from {in_words(old)} to {in_words(new)}"
            text = f"The prompt form of {name} changed {change}."
            edit.report.notes.append(Note(text, "prompt_form", [name]))
    for name, form in forms.items():
        edit.config.change_expert(name, prompt_form=form)
    edit.chat_template = supplied_chat_template(job.pool.tokenizer, forms)


def fallback_choice(
    edit: RepositoryEdit, device: torch.device, newcomers: Mapping[str, Checkpoint]
) -> FallbackChoice:
    """Compare the members as the edit leaves them. Only what has changed is measured again."""
    original, config, forms = edit.original, edit.config, _stored_forms(edit)
    earlier_forms = dict(
        zip(original.config.expert_names, original.config.prompt_forms, strict=True)
    )
    members: dict[str, Checkpoint] = {
        name: StoredRoute(source=original, member=name, end_tokens=ends, unknown_tokens=unknown)
        for name, ends, unknown in zip(forms, config.end_tokens, config.unknown_tokens, strict=True)
    }
    same = {name for name in forms.keys() - newcomers if forms[name] == earlier_forms[name]}
    known = edit.report.router.everyday_losses if edit.report.router else {}
    return FallbackChoice(
        config.text_config,
        original.tokenizer,
        device,
        {**members, **newcomers},
        forms,
        config.fallback,
        replaceable=config.fallback_blend is not None,
        # A blend is asked in the fallback's form.
        losses={key: known[key] for key in known if {config.fallback, *key.split(PLUS)} <= same},
    )


def choose_fallback_again(edit: RepositoryEdit, choice: FallbackChoice) -> None:
    """Do so for an edit that changes the members but fits no topic."""
    edit.config.fallback_blend = choice.blend()
    if (report := edit.report.router) is None:
        return
    report.everyday_losses = choice.losses
    if report.fallback not in (None, answering := fallback_name(edit.config)):
        report.fallback, report.off_topic, report.base_prompts = answering, {}, {}


def change_topics(
    edit: RepositoryEdit, job: Job, router: TopicRouter, choice: FallbackChoice
) -> FittedRouter:
    """Fit the topics that the job has prompts or descriptions for, and keep the rest."""
    earlier = edit.report.router
    # An earlier release's examples were not checked for being typical.
    examples = earlier.examples if earlier and router.settings.get("redacted") else {}
    # A description that has been replaced must not live on as an example.
    lines = {topic.description for topic in router.topics}
    kept = {name: text for name, text in examples.items() if text not in lines}
    fitted = fit_topics(job, router, edit.original.centre, choice, kept)
    fitted.report.encoder = earlier.encoder if earlier else None
    fitted.report.alike = alike_pairs(router.topics)
    return fitted


def record_router(
    edit: RepositoryEdit, fitted: FittedRouter, changed: Collection[str], prompted: Collection[str]
) -> None:
    """An expert keeps its earlier figures if the router still has its earlier prompts."""
    report, new = edit.report, fitted.report
    earlier = report.router.confusion if report.router else {}
    kept = {name: row for name, row in earlier.items() if name not in prompted}
    new.confusion = kept | new.confusion
    if report.router:
        reliance = report.router.system_reliance
        new.system_reliance |= {name: reliance[name] for name in reliance if name not in prompted}
        if BASE_NAME not in prompted:
            new.base_prompts = report.router.base_prompts
    stale = {*WARNING_KINDS, "stale_figures", "no_router"}
    report.drop_notes(lambda note: note.kind in stale)
    report.router, edit.config.fallback_blend = new, fitted.fallback_blend
    # The earlier figures may count prompts that went to an expert which is gone.
    members = {*edit.config.expert_names}
    report.warnings += [note for note in new.warnings() if {*note.experts} <= members]
    report.notes += fitted.notes
    if kept:
        report.notes.append(_stale_figures(kept, changed))


def _stale_figures(kept: Collection[str], changed: Collection[str]) -> Note:
    return Note(
        f"The held-out figures of {', '.join(kept)} were measured before the change to "
        f"{', '.join(changed)}; the model keeps no prompts to measure them again.",
        "stale_figures",
        changed,
    )
