"""The checks that need no weights, and what a merge is expected to take."""

import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from mediator_hf.checkpoints import InputMetadata, read_metadata
from mediator_hf.checkpoints.descriptions import card_description, described_note
from mediator_hf.checkpoints.model.generation_settings import settings_notes
from mediator_hf.devices import BEST, CPU, best_device
from mediator_hf.job.context import stands_in_chat
from mediator_hf.job.distributed import Distributed
from mediator_hf.merging import needs
from mediator_hf.notes import Note
from mediator_hf.options import BASE_NAME, MergeOptions, load_options
from mediator_hf.prompts import Example, encode_all, summaries
from mediator_hf.prompts.encoding import check_description
from mediator_hf.recipe_table import READ_BY, recipe_class
from mediator_hf.repository.storage.staging import check_destination
from mediator_hf.runtime.errors import OptionError
from mediator_hf.validation import user_path

from .losses import LOSSES, refuse_losses


def duration(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{max(10, round(seconds, -1)):.0f} seconds"


@dataclass
class Estimate:
    """Rough upper figures in bytes. `disk_bytes` is beside the output, scratch files included.

    `seconds` is the time on `device` if every full fine-tune is a long one, and `least_seconds` if
    none is.
    """

    base: str
    model_bytes: int
    output_bytes: int
    memory_bytes: int
    disk_bytes: int
    download_bytes: int
    notes: list[Note]
    warnings: list[Note] = field(default_factory=list)
    device: str = "cpu"
    seconds: float = 0.0
    least_seconds: float = 0.0

    def __str__(self) -> str:
        least, most = duration(self.least_seconds), duration(self.seconds)
        time = most if least == most else f"{least} for short fine-tunes, and {most} for long ones"
        return "\n".join(
            [
                f"The inputs pass every check that needs no weights. Base: {self.base}",
                *self.notes,
                *(f"Warning: {warning}" for warning in self.warnings),
                f"Expected size: up to about {self.output_bytes / 1e6:,.1f} MB, "
                f"{self.output_bytes / self.model_bytes:.2f}x one model",
                f"Expected memory: about {self.memory_bytes / 1e9:,.1f} GB",
                f"Expected disk: {self.disk_bytes / 1e6:,.1f} MB beside the output, "
                f"and {self.download_bytes / 1e6:,.1f} MB to download",
                f"Expected time on {self.device}, downloads aside: about {time}",
            ]
        )


def announce(lines: Iterable[str]) -> None:
    """Tell the user now, while there is still time to stop. Under torchrun, only once."""
    if os.environ.get("RANK", "0") == "0":
        for line in lines:
            print(line, file=sys.stderr, flush=True)


def budget_warnings(budget: float) -> list[Note]:
    """A budget of more than a whole model is usually a percentage."""
    if budget <= 1:
        return []
    text = (
        f"A budget of {budget:g} means {budget:g} models: the deltas may take {budget:g} times the "
        f"size of one model. For {budget:g}%, give {budget / 100:g}."
    )
    return [Note(text, "large_budget")]


def checked_metadata(options: MergeOptions) -> InputMetadata:
    announce(f"Warning: {warning}" for warning in budget_warnings(options.budget))
    metadata = read_metadata(
        options.base,
        options.experts,
        trust_remote_code=options.trust_remote_code,
        chat_template_from=options.chat_template_from,
        dtype=options.dtype,
        adapter_base=options.adapter_base,
    )
    recipe_class(options.recipe).check(options, metadata)
    settings = {name: member.generation_config for name, member in metadata.members.items()}
    refuse_losses([*metadata.notes, *settings_notes(settings)], options.accept_loss)
    return metadata


def with_descriptions(
    options: MergeOptions, metadata: InputMetadata
) -> tuple[MergeOptions, list[Note]]:
    """An expert with neither prompts nor a description is described by its card, if it can be."""
    given = {*options.prompts, *options.describe}
    missing = [name for name in options.experts if name not in given and name != options.fallback]
    if not missing or options.recipe not in READ_BY["describe"]:
        return options, []
    lines = {name: card_description(metadata.members[name].source) for name in missing}
    if lacking := [name for name in missing if not lines[name]]:
        if not given and options.router is None:
            return options, []
        raise OptionError(
            f"prompts: none for {', '.join(lacking)}, and no card says what for. Give every expert "
            "--prompts or --describe, or give none; only the fallback may go without"
        )
    notes = [described_note(name, str(line)) for name, line in lines.items()]
    described = options.model_copy(update={"describe": options.describe | lines})
    # The router has grown, and must still fit the budget.
    recipe_class(options.recipe).check(described, metadata)
    return described, notes


def checked_prompts(options: MergeOptions, metadata: InputMetadata) -> dict[str, list[Example]]:
    """The experts' examples. All are encoded, to find any that the model could not read."""
    examples, rows = options.load_prompts(), _known_rows(metadata)
    announce(summaries(examples))
    for name, own in examples.items():
        template = metadata.chat_template(name) or metadata.chat_template(metadata.template_owner)
        encode_all(name, own, metadata.base_tokenizer, template, rows=rows)
    if rows is not None:
        for name, line in options.describe.items():
            template = metadata.chat_template(name) if stands_in_chat(options, name) else None
            check_description(name, line, metadata.base_tokenizer, template, rows)
    return examples


def _known_rows(metadata: InputMetadata) -> int | None:
    """The base's tokens below this id have a row in some input.

    None if an adapter may bring rows, since only its weights show them. The job checks again.
    """
    base = metadata.members[BASE_NAME].tokenizer_info.ids
    rows = 0
    for member in metadata.members.values():
        count, own = member.config.get_text_config().vocab_size, member.tokenizer_info
        moved = [base[text] + 1 for text in own.added if text in base and own.ids[text] < count]
        rows = max(rows, count, *moved)
    # An adapter that is smaller than a 16-bit embedding holds none.
    embedding_bytes = 2 * rows * metadata.config.get_text_config().hidden_size
    adapters = (metadata.members[name].source for name in metadata.adapters)
    sizes = (sum(own.sizes[file] for file in own.weight_files()) for own in adapters)
    return None if any(size >= embedding_bytes for size in sizes) else rows


def chosen_device(distributed: Distributed, name: str, needed_bytes: int) -> torch.device:
    device = distributed.device(name, needed_bytes)
    if name == BEST and (best := best_device()) != CPU:
        cause = f"{best} cannot give it {needed_bytes / 1e9:.1f} GB; --device {best} overrides"
        announce([f"Working on {device}" + (f", since {cause}." if device == CPU else ".")])
    return device


def estimate(options: MergeOptions, metadata: InputMetadata) -> Estimate:
    memory = needs.memory_bytes(options, metadata)
    device = chosen_device(Distributed(), options.device, memory)
    least_seconds, seconds = needs.seconds(options, metadata, device)
    return Estimate(
        base=metadata.base_source,
        model_bytes=metadata.model_bytes,
        output_bytes=needs.output_bytes(options, metadata),
        memory_bytes=memory,
        disk_bytes=needs.disk_bytes(options, metadata),
        download_bytes=metadata.download_bytes,
        notes=[note for note in metadata.notes if note.kind not in LOSSES],
        warnings=[
            *budget_warnings(options.budget),
            *(note for note in metadata.notes if note.kind in LOSSES),
        ],
        device=str(device),
        seconds=seconds,
        least_seconds=least_seconds,
    )


def dry_run(
    recipe_file: str | Path | None = None,
    *,
    out: str | Path | None = None,
    overwrite: bool = False,
    **options: Any,
) -> Estimate:
    """Check the inputs, and `out` if it is given, and estimate size, memory, disk and time."""
    chosen = load_options(recipe_file, **options)
    Distributed().device(chosen.device)
    metadata = checked_metadata(chosen)
    if out is not None:
        check_destination(user_path(out), [*chosen.inputs(), *metadata.folders], overwrite)
    checked_prompts(chosen, metadata)
    chosen, notes = with_descriptions(chosen, metadata)
    return estimate(chosen, replace(metadata, notes=[*metadata.notes, *notes]))
