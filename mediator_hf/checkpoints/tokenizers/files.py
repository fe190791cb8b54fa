"""Load a tokenizer from the files that an input has, so that it can be saved again unchanged."""

import fnmatch
import inspect
import json
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import transformers
from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerBase
from transformers.utils import CHAT_TEMPLATE_DIR, CHAT_TEMPLATE_FILE

from mediator_hf.checkpoints.problems import reading
from mediator_hf.checkpoints.sources import PROCESSOR_TEMPLATE_FILE, TOKENIZER_FILES, Source, locate
from mediator_hf.runtime.errors import CheckpointError

_SETTINGS, _SPECIAL_TOKENS = "tokenizer_config.json", "special_tokens_map.json"
_SIDE_FILES = (_SPECIAL_TOKENS, "added_tokens.json", CHAT_TEMPLATE_FILE, PROCESSOR_TEMPLATE_FILE)


def load_tokenizer(
    source: Source, config: PreTrainedConfig, trust_remote_code: bool
) -> PreTrainedTokenizerBase | None:
    """Load an input's tokenizer, or return None if it has no vocabulary file.

    AutoTokenizer would make an empty tokenizer of such a folder.
    """
    if not any(fnmatch.filter(source.sizes, pattern) for pattern in TOKENIZER_FILES):
        return None
    with reading("the tokenizer"):
        stored = source.json(_SETTINGS) if _SETTINGS in source.sizes else {}
        stock = hasattr(transformers, str(stored.get("tokenizer_class")))
        if stored.get("auto_map") and not (stock or trust_remote_code):
            raise CheckpointError("its tokenizer's own code runs only with --trust-remote-code")
        # The config selects per-model corrections, and an adapter's folder has none.
        tokenizer = AutoTokenizer.from_pretrained(
            source.folder, config=config, trust_remote_code=trust_remote_code
        )
    if not tokenizer.chat_template and PROCESSOR_TEMPLATE_FILE in source.sizes:
        tokenizer.chat_template = _processor_template(source, tokenizer)
    return tokenizer


def _processor_template(source: Source, tokenizer: PreTrainedTokenizerBase) -> str | None:
    """Return a multimodal model's template, unless it takes messages only as lists of parts."""
    with suppress(CheckpointError), reading(PROCESSOR_TEMPLATE_FILE):
        template = source.json(PROCESSOR_TEMPLATE_FILE)["chat_template"]
        chat = [{"role": "user", "content": "a plain message"}]
        rendered = tokenizer.apply_chat_template(chat, chat_template=template, tokenize=False)
        return template if chat[0]["content"] in rendered else None
    return None


def load_on_parent(
    source: Source,
    parent: Callable[[], PreTrainedTokenizerBase],
    config: PreTrainedConfig,
    trust_remote_code: bool,
) -> PreTrainedTokenizerBase | None:
    """Load the parent's vocabulary under an input's settings and templates.

    Return None if the input has neither.
    """
    present = [name for name in (_SETTINGS, *_SIDE_FILES) if name in source.sizes]
    if not present:
        return None
    with tempfile.TemporaryDirectory(prefix="mediator-") as scratch, reading("the tokenizer"):
        folder, inherited = Path(scratch), savable(parent())
        templates, inherited.chat_template = inherited.chat_template, None
        inherited.save_pretrained(folder)
        settings = json.loads((folder / _SETTINGS).read_bytes())
        settings.pop("chat_template", None)
        for name in (_SPECIAL_TOKENS, _SETTINGS):
            settings |= source.json(name) if name in present else {}
        (folder / _SETTINGS).write_text(json.dumps(settings))
        for name in set(present) - {_SETTINGS}:
            shutil.copyfile(source.folder / name, folder / name)
        if (source.folder / CHAT_TEMPLATE_DIR).is_dir():
            shutil.copytree(source.folder / CHAT_TEMPLATE_DIR, folder / CHAT_TEMPLATE_DIR)
        tokenizer = load_tokenizer(locate(scratch), config, trust_remote_code)
    if tokenizer is not None and not tokenizer.chat_template:
        tokenizer.chat_template = templates
    return tokenizer


def savable(tokenizer: PreTrainedTokenizerBase) -> PreTrainedTokenizerBase:
    """Return the tokenizer, or an equal one that reads the same however often it is saved.

    A model's tokenizer class rebuilds its pipeline from its arguments, and does not save all of
    them: Llama's loses `legacy`. The generic class loads the pipeline that was saved.
    """
    parameters = inspect.signature(type(tokenizer).__init__).parameters
    forgotten = [
        name
        for name, parameter in parameters.items()
        if name not in tokenizer.init_kwargs
        and isinstance(value := vars(tokenizer).get(name), bool)
        and isinstance(parameter.default, bool)
        and value != parameter.default
    ]
    stock = type(tokenizer).__module__.startswith("transformers.")
    if not (forgotten and stock and isinstance(tokenizer, transformers.TokenizersBackend)):
        return tokenizer
    kept = (
        "chat_template",
        "model_max_length",
        "model_input_names",
        "padding_side",
        "truncation_side",
        "clean_up_tokenization_spaces",
        "split_special_tokens",
        "extra_special_tokens",
    )
    return transformers.TokenizersBackend(
        tokenizer_object=tokenizer.backend_tokenizer,
        **{name: getattr(tokenizer, name) for name in kept} | tokenizer.special_tokens_map,
    )
