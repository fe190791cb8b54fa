"""Run a merge's checks that need no weights, and estimate its size, memory, disk and time."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mediator_hf.checkpoints import InputMetadata
from mediator_hf.job.distributed import ONE_PROCESS
from mediator_hf.job.work import duration, probed_rates
from mediator_hf.merging import needs
from mediator_hf.notes import Note, first_lines
from mediator_hf.options import MergeOptions, load_options

from .input_checks import budget_warnings, checked_metadata, checked_prompts, with_descriptions
from .losses import LOSSES
from .preflight import Preflight, chosen_device
from .tuning.in_merge import MergeTuning


@dataclass
class Estimate:
    """What a merge is expected to need, as rough upper figures.

    `disk_bytes` is the space beside the output, scratch files included. `seconds` is the time on
    `device` if every full fine-tune is a long one, and `least_seconds` if none is.
    """

    base: str
    model_bytes: int
    output_bytes: int
    memory_bytes: int
    disk_bytes: int
    download_bytes: int
    notes: list[str]
    warnings: list[str] = field(default_factory=list)
    device: str = "cpu"
    seconds: float = 0.0
    least_seconds: float = 0.0

    def __str__(self) -> str:
        least, most = duration(self.least_seconds), duration(self.seconds)
        time = most if least == most else f"{least} for short fine-tunes, and {most} for long ones"
        return "\n".join(
            [
                f"The inputs pass every check that needs no weights. Base: {self.base}",
                *first_lines(self.notes),
                *first_lines([f"Warning: {warning}" for warning in self.warnings]),
                f"Expected size: up to about {self.output_bytes / 1e6:,.1f} MB, "
                f"{self.output_bytes / self.model_bytes:.2f}x one model",
                f"Expected memory: about {self.memory_bytes / 1e9:,.1f} GB",
                f"Expected disk: {self.disk_bytes / 1e6:,.1f} MB beside the output, "
                f"and {self.download_bytes / 1e6:,.1f} MB to download",
                f"Expected time on {self.device}, downloads aside: about {time}",
            ]
        )


def estimate(options: MergeOptions, metadata: InputMetadata, notes: list[Note]) -> Estimate:
    """Return the estimate for inputs that have passed their checks, which left these `notes`."""
    losses = [note for note in notes if note.kind in LOSSES]
    memory = needs.memory_bytes(options, metadata)
    device = chosen_device(ONE_PROCESS, options.device, memory)
    least_seconds, seconds = needs.seconds(options, metadata, device)
    return Estimate(
        base=metadata.base_source,
        model_bytes=metadata.model_bytes,
        output_bytes=needs.output_bytes(options, metadata),
        memory_bytes=memory,
        disk_bytes=needs.disk_bytes(options, metadata),
        download_bytes=metadata.download_bytes,
        notes=[note.text for note in notes if note not in losses],
        warnings=[note.text for note in [*budget_warnings(options.budget), *losses]],
        device=str(device),
        seconds=seconds,
        least_seconds=least_seconds,
    )


def dry_run(
    recipe_file: str | Path | None = None,
    *,
    out: str | Path | None = None,
    overwrite: bool = False,
    run_code: bool = False,
    **options: Any,
) -> Estimate:
    """Check the inputs, and `out` if it is given, and estimate size, memory, disk and time."""
    chosen = load_options(recipe_file, **options)
    ONE_PROCESS.device(chosen.device)
    metadata = checked_metadata(chosen)
    if out is not None:
        Preflight(out, overwrite, [*chosen.inputs(), *metadata.folders])
    examples = checked_prompts(chosen, metadata)
    chosen, notes = with_descriptions(chosen, metadata)
    expected = estimate(chosen, metadata, [*metadata.notes, *notes])
    if chosen.tune:
        tuning = MergeTuning(chosen, metadata, examples, run_code)
        seconds = tuning.work.seconds(probed_rates(ONE_PROCESS.device(expected.device)))
        expected.memory_bytes = max(expected.memory_bytes, tuning.memory_bytes)
        expected.least_seconds += seconds
        expected.seconds += seconds
    return expected
