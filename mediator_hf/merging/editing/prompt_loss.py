"""Stops a refit that would make the router forget prompts, or keep those that it gives away."""

from collections.abc import Mapping, Sized

from mediator_hf.options import MergeOptions
from mediator_hf.repository.report.exposure import exposes_prompts
from mediator_hf.repository.storage.tensors import MergedTensors
from mediator_hf.routing.mlp import HELD_OUT_EVERY
from mediator_hf.runtime.errors import OptionError
from mediator_hf.runtime.routers import MlpRouter

# A file from which a few bad prompts were taken out is still the expert's whole file.
KEPT_SHARE = 0.9


def known_prompts(original: MergedTensors) -> dict[str, int]:
    """Return, by name, the least number of prompts that the router can have been fitted on."""
    router, report = original.config.router or {}, original.report.router
    if "topics" in router:
        return {topic["name"]: topic["prompts"] for topic in router["topics"] if topic["prompts"]}
    # The other routers keep no count, but the report has that of the prompts that were held out.
    step = HELD_OUT_EVERY if router.get("kind") == MlpRouter.kind else 1
    held_out = report.confusion if report else {}
    return {name: step * (sum(row.values()) - 1) + 1 for name, row in held_out.items()}


def check_nothing_is_lost(
    original: MergedTensors,
    options: MergeOptions,
    given: Mapping[str, Sized],
    keeps_other_topics: bool,
    replace: bool,
) -> None:
    known = known_prompts(original)
    absent = [name for name in known if name not in given]
    if keeps_other_topics:
        if absent and exposes_prompts(original.config.router):
            raise OptionError(
                "this router gives away the prompts that it was fitted on, so all of it must be "
                f"fitted again. Give --prompts for {', '.join(absent)} too. If those are lost, "
                "pass --router and --replace, and --describe each expert that has no prompts"
            )
        known = {name: count for name, count in known.items() if name in given}
    losses = [
        f"{len(given.get(name, ()))} for {name}, which has {count}"
        for name, count in known.items()
        if len(given.get(name, ())) < KEPT_SHARE * min(count, options.max_prompts)
    ]
    if losses and not replace:
        raise OptionError(
            f"the router would forget prompts: you gave {'; '.join(losses)}. The model keeps no "
            "prompts, so to add some, append them to the file that it was fitted on and give all "
            "of that with --prompts. To forget the earlier ones, pass --replace"
        )
