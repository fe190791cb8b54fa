"""Open the inputs' weights, check them, and put them under one set of names and token ids."""

import copy
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import torch
import xxhash
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase

from mediator_hf.notes import Note

from .adapters.leftover import check_finished, leftover_adapter_note
from .adapters.lora_checkpoint import AdapterWeights
from .checkpoint import Checkpoint, Origin
from .input_model import BASE
from .metadata import InputMetadata
from .model.architecture import set_tying, total_bytes
from .model.composite import is_composite
from .model.configs import keep_longest_limit
from .model.generation_settings import agreed_settings, expert_settings, lost_settings
from .parents import parents_first
from .problems import Problems
from .tokenizers.conversation import chat_templates, end_tokens
from .tokenizers.files import savable
from .tokenizers.shared import added_token_notes
from .tokenizers.vocabulary import Vocabulary
from .weights.aligned import AlignedCheckpoint, Alignment
from .weights.distance import MAX_DISTANCE, distances, sample_matrices
from .weights.full_checkpoint import InputWeights, SavedWeights, Weights, vocabulary_rows
from .weights.left_out import left_out_notes
from .weights.tensor_files import TensorFiles


@dataclass
class Pool:
    """This holds the base and the experts, ready to be merged.

    `config`, `tokenizer` and `shapes` describe the merged model. Of two tied tensors, `shapes` has
    only the first.
    """

    config: PreTrainedConfig
    dtype: torch.dtype
    tokenizer: PreTrainedTokenizerBase
    generation_config: GenerationConfig
    shapes: dict[str, torch.Size]
    base: Checkpoint
    experts: dict[str, Checkpoint]
    notes: list[Note]

    @property
    def model_bytes(self) -> int:
        return total_bytes(self.shapes, self.dtype)

    def is_untouched(self, name: str) -> bool:
        """Return whether every expert inherits a tensor, which any merge then leaves as it is."""
        return all(expert.inherits(name) for expert in self.experts.values())

    @cached_property
    def factor_bytes(self) -> dict[str, int]:
        """Return the bytes of the factors of each expert that is an adapter of the base."""
        sizes = {
            name: sum(factor.numel() for key in self.shapes for factor in expert.factors(key) or ())
            for name, expert in self.experts.items()
        }
        return {name: size * self.dtype.itemsize for name, size in sizes.items() if size}


def open_pool(metadata: InputMetadata, *, allow_distant: bool = False) -> Pool:
    """Fetch the weights and check them. Only headers and a few tensors are loaded."""
    architecture, inputs = metadata.architecture, metadata.inputs
    weights = _open_weights(metadata)
    row_counts = {name: vocabulary_rows(weights[name].headers, architecture) for name in inputs}
    tokenizer_infos = {name: model.tokenizer_info for name, model in inputs.items()}
    vocabulary = Vocabulary(metadata.base_tokenizer, tokenizer_infos, row_counts)
    alignment = Alignment(weights, vocabulary, architecture.vocabulary_tensors)
    experts = {name: _checkpoint(name, metadata, weights, vocabulary, alignment) for name in inputs}
    base = experts.pop(BASE)

    tied = bool(architecture.aliases) and all(
        tensors.same(*pair) for tensors in weights.values() for pair in architecture.aliases.items()
    )
    shapes = architecture.shapes(vocabulary.size, tied)
    notes = [
        *metadata.notes,
        *added_token_notes(inputs, vocabulary.ids, row_counts),
        *left_out_notes(weights),
    ]
    for name, model in inputs.items():
        if model.source.has_adapter and not model.adapter:
            notes.append(
                leftover_adapter_note(
                    name, model.source, weights[name], weights[BASE], architecture
                )
            )
    if architecture.aliases and not tied and getattr(metadata.config, "tie_word_embeddings", False):
        text = "The head is stored apart from the embedding, as some inputs' two differ."
        notes.append(Note(text, "untied_head"))

    inner = {name: shapes[name] for name in shapes if name not in architecture.vocabulary_tensors}
    full = {name: expert for name, expert in experts.items() if name not in metadata.adapters}
    notes += _check_distances(distances(base, full, sample_matrices(inner)), allow_distant)

    dtype = metadata.dtype or _commonest_dtype(weights[BASE])
    tokenizer = _tokenizer(metadata, vocabulary)
    generation_config = _generation_config(
        metadata, vocabulary, tokenizer, [base, *experts.values()]
    )
    for name, expert in experts.items():
        saved = inputs[name].generation_config
        notes += lost_settings(generation_config, name, saved, expert.sampling)
    return Pool(
        config=_config(metadata, vocabulary.size, tied, dtype),
        dtype=dtype,
        tokenizer=tokenizer,
        generation_config=generation_config,
        shapes=shapes,
        base=base,
        experts=experts,
        notes=notes,
    )


def _open_weights(metadata: InputMetadata) -> dict[str, InputWeights]:
    """Read and check the headers of every input. One error lists all the faults."""
    problems, architecture = Problems(), metadata.architecture
    parents = {name: model.parent for name, model in metadata.inputs.items()}
    weights: dict[str, InputWeights] = {}
    for name in parents_first(parents):
        model = metadata.inputs[name]
        with problems.of(name):
            files = TensorFiles(model.files.weights(), model.files)
            if model.adapter is None:
                configs = (model.config, model.saved_config, metadata.config)
                may_tie = any(getattr(config, "tie_word_embeddings", False) for config in configs)
                weights[name] = SavedWeights(files, architecture, may_tie, model.saved_config)
                if model.source.has_adapter and name != BASE and BASE in weights:
                    check_finished(weights[name], weights[BASE], architecture)
            elif parent := weights.get(model.parent):
                weights[name] = AdapterWeights(files, architecture, model.adapter, parent)
    problems.raise_any()
    return {name: weights[name] for name in metadata.inputs}


def _origin(name: str, metadata: InputMetadata, weights: dict[str, InputWeights]) -> Origin:
    model, tensors = metadata.inputs[name], weights[name]
    source = model.source
    if isinstance(tensors, SavedWeights):
        plain = not tensors.is_wrapped and "adapter_config.json" not in source.sizes
        return Origin(source.folder, model.load_tokenizer, loads_as_saved=plain)
    assert isinstance(tensors, AdapterWeights)
    settings = source.json("adapter_config.json") | {"base_model_name_or_path": None}
    if isinstance(modules := settings.get("target_modules"), list):
        # PEFT saves a set, in any order.
        settings["target_modules"] = sorted(map(str, modules))
    digest = xxhash.xxh3_128_hexdigest(ascii((settings, tensors.saved_layout)).encode())
    parent, design = (
        _origin(model.parent, metadata, weights),
        (model.parent, model.load_tokenizer, digest),
    )
    return Origin(source.folder, model.load_tokenizer, parent, design=design)


def _checkpoint(
    name: str,
    metadata: InputMetadata,
    weights: dict[str, InputWeights],
    vocabulary: Vocabulary,
    alignment: Alignment,
) -> Checkpoint:
    model, base = metadata.inputs[name], metadata.inputs[BASE]
    hub_id, revision = model.source.commit
    return AlignedCheckpoint(
        name=name,
        alignment=alignment,
        adapts_base=model.adapter is not None and model.parent == BASE,
        origin=_origin(name, metadata, weights),
        hub_id=hub_id,
        revision=revision,
        license=model.source.licence(),
        chat_template=metadata.chat_template(name),
        sampling=expert_settings(model.generation_config, vocabulary.keeps_ids(name)),
        end_tokens=vocabulary.merged_ids(name, end_tokens(model, base)),
        unknown_tokens=vocabulary.unknown_ranges(name),
        respelt_tokens=vocabulary.respelt[name],
    )


def _check_distances(measured: dict[str, float], allow_distant: bool) -> list[Note]:
    """Refuse the experts that lie too far from the base to be its fine-tunes, or note them."""
    distant = {
        name: f"its weights lie {distance:.0%} of the base's norm away from the base's"
        for name, distance in measured.items()
        if distance > MAX_DISTANCE
    }
    if not allow_distant:
        problems = Problems()
        for name, fact in distant.items():
            problems.add(name, [f"{fact}, too far for a fine-tune; --allow-distant overrides"])
        problems.raise_any()
    return [
        Note(f"{name} may be unrelated: {fact}.", "distant", [name])
        for name, fact in distant.items()
    ]


def _commonest_dtype(weights: Weights) -> torch.dtype:
    """Return the dtype of most of the weights, but no wider than float32."""
    sizes: Counter[torch.dtype] = Counter()
    for header in weights.headers.values():
        sizes[header.dtype] += header.numel() if header.is_floating_point() else 0
    dtype = sizes.most_common(1)[0][0]
    return torch.float32 if dtype == torch.float64 else dtype


def _tokenizer(metadata: InputMetadata, vocabulary: Vocabulary) -> PreTrainedTokenizerBase:
    """Return the merged tokenizer, with the chosen chat template and no path or credential."""
    tokenizer = savable(vocabulary.tokenizer)
    owner, base = metadata.inputs[metadata.template_owner], metadata.inputs[BASE]
    templates = chat_templates(owner.tokenizer_info, base.tokenizer_info)
    tokenizer.chat_template = (
        templates if len(templates) > 1 else next(iter(templates.values()), None)
    )
    if tokenizer.pad_token is None or tokenizer.pad_token_id >= vocabulary.size:
        tokenizer.pad_token = tokenizer.eos_token
    tokenizer.name_or_path = ""
    # A tokenizer saves whatever it was once loaded with.
    for private in ("token", "use_auth_token", "cache_dir"):
        tokenizer.init_kwargs.pop(private, None)
    if any(is_composite(model.saved_config) for model in metadata.inputs.values()):
        # AutoProcessor would look for the files of a tower that is not there.
        tokenizer.init_kwargs.pop("processor_class", None)
        tokenizer._processor_class = None
    return tokenizer


def _generation_config(
    metadata: InputMetadata,
    vocabulary: Vocabulary,
    tokenizer: PreTrainedTokenizerBase,
    checkpoints: list[Checkpoint],
) -> GenerationConfig:
    """Return the settings that all experts share, with the end tokens of every checkpoint."""
    experts = {name: model.generation_config for name, model in metadata.inputs.items()}
    base = experts.pop(BASE)
    config = agreed_settings(base, experts.values(), all(map(vocabulary.keeps_ids, experts)))
    ends = {token for checkpoint in checkpoints for token in checkpoint.end_tokens}
    config.eos_token_id = sorted(ends) or None
    if config.pad_token_id is None:
        config.pad_token_id = tokenizer.pad_token_id
    # Left true, this lets transformers rebuild it from the config and lose the end tokens.
    config._from_model_config = False
    return config


def _config(
    metadata: InputMetadata, vocabulary_size: int, tied: bool, dtype: torch.dtype
) -> PreTrainedConfig:
    """Return the base's config, changed to fit the merged vocabulary, tying, dtype and length."""
    config = copy.deepcopy(metadata.config)
    text = config.get_text_config()
    # A few families add rows of their own to what the config states.
    text.vocab_size += vocabulary_size - metadata.architecture.rows
    config.dtype = text.dtype = dtype
    config.name_or_path = text.name_or_path = ""
    set_tying(config, tied)
    keep_longest_limit(config, [model.config for model in metadata.inputs.values()])
    return config
