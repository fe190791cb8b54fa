"""Describe the served merge for the playground, as far as the caller's key may see it."""

import re
from contextlib import suppress

from pydantic import BaseModel, ValidationError

from mediator_hf.repository.report.report import ExpertReport, Report
from mediator_hf.repository.report.router_report import Rate
from mediator_hf.repository.report.topic_report import mean_coefficients
from mediator_hf.serving.version import Served


class Entry(BaseModel):
    """This is an expert, a tuned topic, or both under one name. Unknown figures are None.

    Attributes:
        example: A prompt to try, which is public or is quoted in its description.
        bytes: The size of its deltas.
        share: That size as a share of one model's.
        held_out: How many of its held-out prompts the router sent to it.
        mix: Each expert's mean coefficient, if the topic is tuned.
    """

    name: str
    is_expert: bool
    is_fallback: bool
    description: str | None = None
    example: str | None = None
    source: str | None = None
    bytes: int | None = None
    share: float | None = None
    fidelity: float | None = None
    held_out: Rate | None = None
    mix: dict[str, float] | None = None


class Summary(BaseModel):
    """This is the whole merge. A key that is limited to some experts gets only their `entries`.

    Attributes:
        size: The `bytes` of all the weights, as a multiple of one model's.
        held_out: How many of all the held-out prompts reached their expert.
    """

    name: str
    fingerprint: str
    has_router: bool
    has_chat_template: bool
    entries: list[Entry]
    recipe: str | None = None
    bytes: int | None = None
    size: float | None = None
    held_out: Rate | None = None
    warnings: list[str] = []


def _report(served: Served) -> Report | None:
    """Return the merge's report. A model runs without one, so the playground does too."""
    with suppress(ValidationError):
        report = Report.model_validate(served.report)
        return report if report.model_bytes > 0 else None
    return None


def _example(description: str | None, reported: str | None) -> str | None:
    """Return a prompt to try. A report has the description in its place if it found none."""
    if quoted := re.search('such as ["“]([^"”]+)["”]', description or ""):
        return quoted[1]
    return None if reported == description else reported


def _add_figures(entry: Entry, report: Report, expert: ExpertReport | None) -> None:
    if expert is not None:
        entry.description, entry.source = expert.description, expert.source
        entry.bytes, entry.share = expert.bytes, expert.bytes / report.model_bytes
        entry.fidelity = expert.fidelity
    if report.router is not None:
        entry.example = _example(entry.description, report.router.examples.get(entry.name))
        if counts := report.router.confusion.get(entry.name):
            entry.held_out = Rate.of(entry.name, counts)


def summary(served: Served) -> Summary:
    """Return what the page shows of a merge, and the names that it may offer."""
    config, report = served.config, _report(served)
    reported = {expert.name: expert for expert in [report.base, *report.experts]} if report else {}
    experts, entries = {*served.experts}, []
    for name in dict.fromkeys([*served.experts, *served.topics]):
        entry = Entry(name=name, is_expert=name in experts, is_fallback=name == config.fallback)
        if name in served.topics and config.is_tuned(name):
            means = mean_coefficients(config.mixes[name]["coefficients"])
            entry.mix = {key: mean for key, mean in means.items() if key in experts}
        if report is not None:
            _add_figures(entry, report, reported.get(name))
        entries.append(entry)
    result = Summary(
        name=served.name,
        fingerprint=served.fingerprint,
        has_router=config.router is not None,
        has_chat_template=served.has_chat_template,
        entries=entries,
    )
    if report is not None and not served.is_limited:
        result.recipe, result.bytes, result.size = report.recipe, report.total_bytes, report.size
        result.warnings = report.warnings
        if report.router is not None and report.router.confusion:
            result.held_out = report.router.held_out()
    return result
