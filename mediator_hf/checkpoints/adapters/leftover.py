"""Find out whether a folder's full weights already hold the adapter that lies beside them."""

from contextlib import suppress
from dataclasses import replace

import torch

from mediator_hf.checkpoints.input_model import BASE, experts_named
from mediator_hf.checkpoints.model.architecture import Architecture
from mediator_hf.checkpoints.sources import Source
from mediator_hf.checkpoints.weights.full_checkpoint import InputWeights
from mediator_hf.checkpoints.weights.tensor_files import TensorFiles
from mediator_hf.notes import Note
from mediator_hf.runtime.errors import CheckpointError

from .lora_checkpoint import AdapterWeights
from .options import parse_adapter_options


def check_finished(full: InputWeights, base: InputWeights, architecture: Architecture) -> None:
    """Refuse full weights that are only a copy of the base's, since the adapter would be lost."""
    names = architecture.tensors
    if all(torch.equal(full.read(name).float(), base.read(name).float()) for name in names):
        raise CheckpointError(
            "its full weights are the base's, so the fine-tune must be the adapter beside them; "
            "give a folder that holds the adapter alone"
        )


def leftover_adapter_note(
    name: str, source: Source, full: InputWeights, base: InputWeights, architecture: Architecture
) -> Note:
    """Return a note on whether leaving out the adapter beside the full weights loses anything."""
    experts = experts_named(name)
    with suppress(CheckpointError):
        if name != BASE and _holds_adapter(source, full, base, architecture):
            text = f"The full weights of {name} already hold the adapter that lies beside them."
            return Note(text, "unused_adapter", experts)
    text = (
        f"{name} has an adapter beside its full weights, and nothing shows that they hold it. Only "
        "the full weights are used; keep the two in folders of their own."
    )
    return Note(text, "lost_adapter", experts)


def _holds_adapter(
    source: Source, full: InputWeights, base: InputWeights, architecture: Architecture
) -> bool:
    """Return whether the full weights have moved from the base in the adapter's direction.

    The projection of their change on the adapter's is about 1 with the adapter and 0 without, since
    any other training adds a change that is nearly orthogonal to it.
    """
    # Without a config.json, the folder reads as an adapter.
    sizes = {name: size for name, size in source.sizes.items() if name != "config.json"}
    alone = replace(source, sizes=sizes)
    options = parse_adapter_options(source.json("adapter_config.json"))
    adapted = AdapterWeights(TensorFiles(alone.fetch_weights()), architecture, options, base)
    along = length = 0.0
    for name in architecture.tensors:
        if base.headers[name].shape == adapted.headers[name].shape == full.headers[name].shape:
            start = base.read(name).float()
            change = adapted.read(name).float() - start
            along += float(((full.read(name).float() - start) * change).sum())
            length += float(change.square().sum())
    return along >= length / 2
