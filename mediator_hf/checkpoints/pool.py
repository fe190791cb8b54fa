"""The inputs with their weights: checked, and readable under one set of names and token ids."""

import copy
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import torch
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
from .model.generation_settings import agreed_settings, lost_settings, own_settings
from .parents import lineage
from .problems import Problems, some
from .tokenizers.conversation import chat_templates, end_tokens
from .tokenizers.files import savable
from .tokenizers.vocabulary import Vocabulary
from .weights.aligned import AlignedCheckpoint, Alignment
from .weights.distance import MAX_DISTANCE, distances, sample_matrices
from .weights.full_checkpoint import InputWeights, SavedWeights, Weights, vocabulary_rows
from .weights.left_out import left_out_notes
from .weights.tensor_files import TensorFiles


@dataclass
class Pool:
    """`config`, `tokenizer` and `shapes` describe the merged backbone, without tied aliases."""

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

    @cached_property
    def factor_bytes(self) -> dict[str, int]:
        """Of each expert that is an adapter of the base."""
        sizes = {
            name: sum(own.numel() for key in self.shapes for own in expert.factors(key) or ())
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
    stops = sorted({token for checkpoint in experts.values() for token in checkpoint.end_tokens})
    base = experts.pop(BASE)

    tied = bool(architecture.aliases) and all(
        own.same(*pair) for own in weights.values() for pair in architecture.aliases.items()
    )
    shapes = architecture.shapes(vocabulary.size, tied)
    notes = [*metadata.notes, *_vocabulary_notes(metadata, vocabulary, row_counts)]
    notes += left_out_notes(weights)
    notes += [
        leftover_adapter_note(name, model.source, weights[name], weights[BASE], architecture)
        for name, model in inputs.items()
        if model.source.has_adapter and not model.adapter
    ]
    if architecture.aliases and not tied and getattr(metadata.config, "tie_word_embeddings", False):
        notes.append(
            Note(
                "The head is stored apart from the embedding, as some inputs' two differ.",
                "untied_head",
            )
        )

    inner = {n: shape for n, shape in shapes.items() if n not in architecture.vocabulary_tensors}
    full = {name: expert for name, expert in experts.items() if name not in metadata.adapters}
    notes += _check_distances(distances(base, full, sample_matrices(inner)), allow_distant)

    dtype = metadata.dtype or _commonest_dtype(weights[BASE])
    tokenizer = _tokenizer(metadata, vocabulary)
    settings = {name: inputs[name].generation_config for name in experts}
    same_ids = all(map(vocabulary.keeps_ids, experts))
    generation_config = agreed_settings(inputs[BASE].generation_config, settings.values(), same_ids)
    for name, expert in experts.items():
        notes += lost_settings(generation_config, name, settings[name], expert.sampling)
    generation_config.eos_token_id = stops or None
    if generation_config.pad_token_id is None:
        generation_config.pad_token_id = tokenizer.pad_token_id
    # Left true, this lets transformers rebuild it from the config and lose the end tokens.
    generation_config._from_model_config = False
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
    problems, architecture = Problems(), metadata.architecture
    parents = {name: model.parent for name, model in metadata.inputs.items()}
    weights: dict[str, InputWeights] = {}
    for name in sorted(parents, key=lambda name: len(lineage(name, parents))):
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
    model, own = metadata.inputs[name], weights[name]
    source = model.source
    if isinstance(own, SavedWeights):
        plain = not own.is_wrapped and "adapter_config.json" not in source.sizes
        return Origin(source.folder, model.load_tokenizer, loads_as_saved=plain)
    return Origin(source.folder, model.load_tokenizer, _origin(model.parent, metadata, weights))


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
        sampling=own_settings(model.generation_config, vocabulary.keeps_ids(name)),
        end_tokens=vocabulary.merged_ids(name, end_tokens(model, base)),
        unknown_tokens=vocabulary.unknown_ranges(name),
        respelt_tokens=vocabulary.respelt[name],
    )


def _vocabulary_notes(
    metadata: InputMetadata, vocabulary: Vocabulary, rows: dict[str, int]
) -> list[Note]:
    base = metadata.inputs[BASE].tokenizer_info
    notes = []
    for name, model in metadata.inputs.items():
        ids = model.tokenizer_info.ids
        new = [text for text in model.tokenizer_info.added if text not in base.ids]
        if kept := [text for text in new if ids[text] < rows[name]]:
            moved = sum(ids[text] != vocabulary.ids[text] for text in kept)
            renumbered = f" ({moved} under new ids)" if moved else ""
            notes.append(
                Note(
                    f"{name} adds the tokens {some(map(repr, kept))}{renumbered}.",
                    "added_tokens",
                    [name],
                )
            )
        if rowless := [repr(text) for text in new if ids[text] >= rows[name]]:
            notes.append(
                Note(
                    f"{name} has no embedding rows for its added tokens {some(rowless)}.",
                    "added_tokens",
                    [name],
                )
            )
        if model.tokenizer_info is base and rows[name] > rows[BASE]:
            notes.append(
                Note(
                    f"{name} has extra embedding rows, but no tokenizer that names them.",
                    "added_tokens",
                    [name],
                )
            )
    return notes


def _check_distances(measured: dict[str, float], allow_distant: bool) -> list[Note]:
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
    sizes: Counter[torch.dtype] = Counter()
    for header in weights.headers.values():
        sizes[header.dtype] += header.numel() if header.is_floating_point() else 0
    dtype = sizes.most_common(1)[0][0]
    return torch.float32 if dtype == torch.float64 else dtype


def _tokenizer(metadata: InputMetadata, vocabulary: Vocabulary) -> PreTrainedTokenizerBase:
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


def _config(
    metadata: InputMetadata, vocabulary_size: int, tied: bool, dtype: torch.dtype
) -> PreTrainedConfig:
    config = copy.deepcopy(metadata.config)
    text = config.get_text_config()
    # A few families add rows of their own to what the config states.
    text.vocab_size += vocabulary_size - metadata.architecture.rows
    config.dtype = text.dtype = dtype
    config.name_or_path = text.name_or_path = ""
    set_tying(config, tied)
    keep_longest_limit(config, [model.config for model in metadata.inputs.values()])
    return config
