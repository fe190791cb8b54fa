"""Keeps the experts' own chat templates for export; a merged model's tokenizer has just one."""

import json
from pathlib import Path

from transformers import PreTrainedTokenizerBase

from mediator_hf.checkpoints import Pool
from mediator_hf.options import BASE_NAME

TEMPLATES_FILE = "expert_chat_templates.json"


def default_template(tokenizer: PreTrainedTokenizerBase) -> str | None:
    templates = tokenizer.chat_template
    return templates.get("default") if isinstance(templates, dict) else templates


def write_chat_templates(folder: Path, pool: Pool) -> None:
    """Only those that differ from the tokenizer's, and no file if there are none."""
    kept = default_template(pool.tokenizer)
    own = {
        name: checkpoint.chat_template
        for name, checkpoint in (pool.experts | {BASE_NAME: pool.base}).items()
        if checkpoint.chat_template not in (None, kept)
    }
    if own:
        (folder / TEMPLATES_FILE).write_text(json.dumps(own, indent=1), encoding="utf-8")
