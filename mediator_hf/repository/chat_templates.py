"""Keep the experts' own chat templates for export; a merged model's tokenizer has just one."""

from transformers import PreTrainedTokenizerBase

from mediator_hf.checkpoints import Pool
from mediator_hf.options import BASE_NAME

TEMPLATES_FILE = "expert_chat_templates.json"


def default_template(tokenizer: PreTrainedTokenizerBase) -> str | None:
    templates = tokenizer.chat_template
    return templates.get("default") if isinstance(templates, dict) else templates


def expert_templates(pool: Pool) -> dict[str, str]:
    """Return, by expert, the chat templates that differ from the tokenizer's."""
    kept = default_template(pool.tokenizer)
    return {
        name: checkpoint.chat_template
        for name, checkpoint in (pool.experts | {BASE_NAME: pool.base}).items()
        if checkpoint.chat_template is not None and checkpoint.chat_template != kept
    }
