"""Stop a refit that would make the router forget prompts, or keep those that it gives away."""

from collections.abc import Mapping, Sized

from mediator_hf.options import MergeOptions
from mediator_hf.repository.report.exposure import exposes_prompts
from mediator_hf.repository.storage.tensors import MergedTensors
from mediator_hf.routing.editing import known_prompts
from mediator_hf.runtime.errors import OptionError

# A file from which a few bad prompts were taken out is still the expert's whole file.
KEPT_SHARE = 0.9


def check_nothing_is_lost(
    original: MergedTensors,
    options: MergeOptions,
    given: Mapping[str, Sized],
    keeps_other_topics: bool,
    replace: bool,
) -> None:
    """Refuse the `given` prompts if they are fewer than the router knows, unless to `replace`."""
    report = original.report.router
    known = known_prompts(original.config.router, report.confusion if report else {})
    absent = [name for name in known if name not in given]
    if keeps_other_topics:
        if absent and (given or options.describe) and exposes_prompts(original.config.router):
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
            "prompts, so to add a few, give them as --corrections, or append them to the file that "
            "it was fitted on and give all of that with --prompts. To forget the earlier ones, "
            "pass --replace"
        )


def check_corrections_are_kept(original: MergedTensors, given: int) -> None:
    """Refuse a new router unless it is `given` about as many corrections as the old one holds."""
    held = sum(original.report.router.corrections.values()) if original.report.router else 0
    if given < KEPT_SHARE * held:
        raise OptionError(
            f"the router holds {held} corrections, which a new one cannot read, and you gave "
            f"{given}. Give them again with --corrections, or pass --replace to forget them"
        )
