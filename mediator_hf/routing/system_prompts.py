"""Refuse experts that only the redacted words of their system prompts could tell apart."""

from collections.abc import Mapping, Sequence

from mediator_hf.repository.report.router_report import RouterReport
from mediator_hf.runtime.errors import OptionError
from mediator_hf.runtime.topic_scores import Topic

from .training_prompts import TrainingPrompt, telling_system


def check_systems_differ(
    report: RouterReport, topics: Mapping[str, Topic], given: Mapping[str, Sequence[TrainingPrompt]]
) -> None:
    """Refuse two experts that the report confuses, if their system prompts were redacted alike."""
    confused = (note.experts for note in report.warnings() if note.kind == "confusable")
    for first, second in (pair for pair in confused if all(given.get(name) for name in pair)):
        one, other = (
            {telling_system(row.typed) for row in given[name]} for name in (first, second)
        )
        if one.isdisjoint(other) and topics[first].system_digests == topics[second].system_digests:
            raise OptionError(
                f"the system prompts of {first} and {second} differ only in names, numbers or "
                "uncommon words, which are kept private, and their prompts are too alike to route "
                f'by. Publish such a word with --describe {first}="...", or reword a system prompt'
            )
