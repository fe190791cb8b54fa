"""Name the optional files of the runtime that a model's layers and deltas need."""

from typing import Any

from mediator_hf.checkpoints import meta_model
from mediator_hf.runtime.deltas import ENCODING_FILES
from mediator_hf.runtime.routed_modules import find_sites


def optional_layer_files(config: Any) -> set[str]:
    """Return the names, without ".py", that the shipped code will import for this config."""
    encodings = {spec.split(":")[0] for expert in config.experts for spec in expert.deltas if spec}
    if not encodings:
        return set()
    sites = find_sites(meta_model(config.text_config), config)
    files = {name for site in sites.values() for name in site.files}
    return files | {ENCODING_FILES[encoding] for encoding in encodings & ENCODING_FILES.keys()}
