"""Put a topic's mix into the edit of a repository, or take it out when it no longer holds."""

from mediator_hf.notes import Note
from mediator_hf.repository.edit import RepositoryEdit
from mediator_hf.repository.report.report import Report
from mediator_hf.repository.report.router_report import BY_EXPERT
from mediator_hf.repository.report.topic_report import TopicReport
from mediator_hf.routing.editing import drop_expert
from mediator_hf.runtime.routers import Router

# Notes of the first kinds are on one attempt to tune a topic, and those of the others on its mix.
ATTEMPT_KINDS = ("untuned", "memorised", "dropped_mix")
MIX_KINDS = ("low_reach", "stale_mix")


def forget_notes(report: Report, topic: str, kinds: tuple[str, ...]) -> None:
    report.drop_notes(lambda note: note.kind in kinds and topic in note.experts)


def forget_router_figures(report: Report, name: str) -> None:
    """Take out what the report says of an expert or a topic that has left the router."""
    if report.router:
        for field in (*BY_EXPERT, "examples", "corrections"):
            getattr(report.router, field).pop(name, None)
        report.router.corrected = None
        report.router.alike = [pair for pair in report.router.alike if name not in pair]
        text = f"The router's figures were measured before {name} was removed."
        report.add_notes(Note(text, "stale_figures", [name]))


def store_mix(edit: RepositoryEdit, topic: str, entry: TopicReport) -> None:
    edit.config.mixes[topic] = entry.model_dump(include={"lead", "coefficients"})
    edit.report.topics[topic] = entry
    edit.recipe.setdefault("tune", {})[topic] = f"path/to/{topic}.valid.jsonl"
    forget_notes(edit.report, topic, MIX_KINDS)


def drop_mix(edit: RepositoryEdit, router: Router | None, topic: str) -> None:
    """Leave a topic untuned. A new topic has nothing else to answer it, so it leaves the router."""
    report = edit.report
    if topic in edit.original.config.new_topics and router is not None:
        drop_expert(router, topic)
        report.drop_notes(lambda note: topic in note.experts)
        forget_router_figures(report, topic)
    del edit.config.mixes[topic]
    report.topics.pop(topic, None)
    forget_notes(report, topic, ATTEMPT_KINDS + MIX_KINDS)
    edit.recipe.get("tune", {}).pop(topic, None)
    if not edit.recipe.get("tune"):
        edit.recipe.pop("tune", None)


def drop_mixes_with(edit: RepositoryEdit, router: Router | None, expert: str) -> None:
    """Drop each mix that was measured with an expert which is removed or replaced, and warn."""
    for topic, mix in list(edit.config.mixes.items()):
        if expert not in (mix["lead"], *mix["coefficients"]):
            continue
        drop_mix(edit, router, topic)
        if topic in edit.original.config.new_topics:
            result = "that topic is gone, with any corrections for it"
        elif topic in edit.config.expert_names:
            result = "that topic is untuned again"
        else:
            continue
        text = f"the mix of {topic} rested on {expert}, so {result}. Run `mediator tune` for it."
        edit.report.add_warnings(Note(text, "dropped_mix", [topic]))


def warn_of_changed_form(edit: RepositoryEdit, expert: str) -> None:
    """Warn of each mix that was measured in the earlier prompt form of its lead `expert`."""
    for topic in (topic for topic, mix in edit.config.mixes.items() if mix["lead"] == expert):
        forget_notes(edit.report, topic, ("stale_mix",))
        text = (
            f"the mix of {topic} was measured in the earlier prompt form of {expert}. Run "
            "`mediator tune` for it."
        )
        edit.report.add_warnings(Note(text, "stale_mix", [topic]))
