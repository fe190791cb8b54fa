"""Open a new expert against a merged model, and refuse one that would change the others."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import GenerationConfig

from mediator_hf.checkpoints import Checkpoint, InputMetadata, Pool, open_pool, read_metadata
from mediator_hf.checkpoints.model.configs import differences
from mediator_hf.checkpoints.model.custom_code import AUTO_CLASS, stock_reference
from mediator_hf.checkpoints.model.generation_settings import lost_settings
from mediator_hf.checkpoints.parents import is_copy
from mediator_hf.checkpoints.problems import Problems
from mediator_hf.checkpoints.sources import locate
from mediator_hf.checkpoints.tokenizers.info import TokenizerInfo
from mediator_hf.checkpoints.watching import WatchedFiles
from mediator_hf.checkpoints.weights.distance import MAX_DISTANCE, distances, sample_matrices
from mediator_hf.merging.losses import refuse_losses
from mediator_hf.notes import Note
from mediator_hf.options import BASE_NAME, NAME, MergeOptions
from mediator_hf.repository.chat_templates import default_template
from mediator_hf.repository.storage.shards import finish_shards, shard_limit, write_shards
from mediator_hf.repository.storage.tensors import MergedTensors, StoredRoute
from mediator_hf.repository.writer import is_same_buffer
from mediator_hf.runtime.errors import CheckpointError, OptionError
from mediator_hf.runtime.wording import some
from mediator_hf.validation import choice

REMEDY = "merge all the experts again"
# In the pool, this names the model that a new adapter was trained on. No expert can take it.
PARENT = "the parent model"


@dataclass(kw_only=True, eq=False)
class Widened(Checkpoint):
    """A checkpoint with the centre's rows for the tokens that only other experts have."""

    narrow: Checkpoint = field(repr=False)
    original: MergedTensors = field(repr=False)

    def read(self, name: str) -> Tensor:
        tensor = self.narrow.read(name)
        if name not in self.original.architecture.vocabulary_tensors or not self.unknown_tokens:
            return tensor
        centre = self.original.centre(name)
        rows = torch.cat([tensor, centre[len(tensor) :]])
        for start, stop in self.unknown_tokens:
            rows[start:stop] = centre[start:stop]
        for old, new in self.respelt_tokens.items():
            old_id, new_id = self.original.tokenizer.convert_tokens_to_ids([old, new])
            if new in self.original.tokenizer.get_added_vocab():
                rows[old_id] = rows[new_id]
        return rows

    def factors(self, name: str) -> tuple[Tensor, Tensor] | None:
        factors = self.narrow.factors(name)
        if factors is None or name not in self.original.architecture.vocabulary_tensors:
            return factors
        left, right = factors
        return pad(left, (0, 0, 0, self.original.shapes[name][0] - len(left))), right


def open_new_expert(
    original: MergedTensors, options: MergeOptions, scratch: Path, watched: list[WatchedFiles]
) -> Pool:
    """Return a pool of one expert, in the merged model's vocabulary, shapes and dtype.

    The files of the models that it reads are added to `watched`.
    """
    [(name, source)] = options.experts.items()
    parent = _parent_location(original, options)
    if options.base is None and parent is None and locate(source).is_adapter:
        raise OptionError(
            f"{name} is an adapter, which needs the exact weights that it was trained on; "
            f"pass --base {original.report.base.source or 'MODEL'}, or --adapter-base {name}=MODEL "
            "if that was not the base"
        )
    stand_in = scratch / BASE_NAME
    if options.base is None:
        _describe_stand_in(original, stand_in)
    metadata = read_metadata(
        options.base or str(stand_in),
        options.experts | ({PARENT: parent} if parent else {}),
        trust_remote_code=options.trust_remote_code,
        adapter_base={name: PARENT} if parent else options.adapter_base,
        keep_tokenizer=True,
    )
    newcomer = metadata.inputs[name]
    respelt = newcomer.tokenizer_info.respelt
    # The tokenizer cannot grow, but a start token that is only spelt differently need not join it.
    if is_renamed := bool({*respelt.values()} - original.tokenizer.get_vocab().keys()):
        renamed = newcomer.tokenizer_info.in_base_spelling()
        metadata.inputs[name] = replace(newcomer, tokenizer_info=renamed)
    _check_descriptions(original, metadata)
    refuse_losses(_notes_on(name, metadata.notes), options.accept_loss)
    if options.base is None:
        _fill_stand_in(original, stand_in)
        metadata.inputs[BASE_NAME] = replace(
            metadata.inputs[BASE_NAME], files=WatchedFiles(BASE_NAME, locate(str(stand_in)))
        )
    watched += metadata.files
    pool = open_pool(
        replace(metadata, base_tokenizer=original.tokenizer), allow_distant=options.allow_distant
    )
    _check_weights(original, pool, name)
    expert = pool.experts[name]
    if is_renamed:
        expert.respelt_tokens = respelt
    shared = GenerationConfig.from_dict(original.generation)
    notes = _notes_on(name, pool.notes)
    notes += lost_settings(shared, name, newcomer.generation_config, expert.sampling)
    refuse_losses(notes, options.accept_loss)
    return replace(
        pool,
        config=original.config.text_config,
        dtype=original.config.dtype,
        tokenizer=original.tokenizer,
        shapes=original.shapes,
        base=_widened(original, pool, pool.base),
        experts={name: _widened(original, pool, pool.experts[name])},
        notes=notes,
    )


def _notes_on(name: str, notes: list[Note]) -> list[Note]:
    """Return the notes on the new expert, less those that compare it with the base.

    The first merge has made those choices, so the expert is compared with the merged model.
    """
    settled = ("chat_template", "generation_settings", "length_limit", "tokenizer")
    return [note for note in notes if name in note.experts and note.kind not in settled]


def _parent_location(original: MergedTensors, options: MergeOptions) -> str | None:
    """Return where to find what a new adapter was trained on, unless that is the base.

    The merged model holds its experts only approximately, so their own files are needed.
    """
    [(name, location)] = options.experts.items()
    sources = {entry.name: entry.source for entry in original.report.experts if entry.name != name}
    given = options.adapter_base.get(name)
    if given is None:
        source = locate(location)
        stored = source.json("adapter_config.json") if source.is_adapter else {}
        claim = str(stored.get("base_model_name_or_path") or "")
        if not claim or is_copy(claim, options.base or original.report.base.source or ""):
            return None
        alike = [other for other, place in sources.items() if is_copy(claim, place or other)]
        if len(alike) > 1:
            raise OptionError(
                f"{name} may have been trained on any of {some(alike)}; pass --adapter-base "
                f"{name}=EXPERT"
            )
        given = alike[0] if alike else BASE_NAME
    if given == BASE_NAME:
        return None
    if given in sources and not sources[given]:
        raise OptionError(
            f"{name} needs the exact weights of {given}, which came from a local folder; pass "
            f"--adapter-base {name}=./FOLDER, or {name}=base if it was trained on the base"
        )
    if given not in sources and NAME.fullmatch(given) and not Path(given).is_dir():
        raise OptionError(f"adapter_base: {choice(given, [*sources, BASE_NAME])}")
    return sources.get(given) or given


def _describe_stand_in(original: MergedTensors, folder: Path) -> None:
    """Write a stand-in for the base without its weights, which wait for the quick checks."""
    config = copy.deepcopy(original.config.text_config)
    if original.report.find("own_code"):
        # The family ships its code, so a new expert may have inherited it.
        config.auto_map = {AUTO_CLASS: stock_reference(config)}
    config.save_pretrained(folder)
    tokenizer = copy.deepcopy(original.tokenizer)
    tokenizer.chat_template = original.templates.get(BASE_NAME, default_template(tokenizer))
    if original.stores_forms and BASE_NAME in original.config.expert_names:
        # The merge's own template may be an expert's, or one that the merge supplied.
        form = original.config.expert(BASE_NAME).prompt_form
        if not (form and form["chat"]):
            tokenizer.chat_template = None
    tokenizer.save_pretrained(folder)
    GenerationConfig().save_pretrained(folder)
    (folder / "model.safetensors").touch()


def _fill_stand_in(original: MergedTensors, folder: Path) -> None:
    """Give the stand-in the weights of the model's base route, or else of its centre."""
    expert = BASE_NAME if BASE_NAME in original.config.expert_names else None
    route = StoredRoute(source=original, expert=expert)
    (folder / "model.safetensors").unlink()
    tensors = ((name, route.read(name)) for name in original.shapes)
    write_shards(folder, "all", tensors, shard_limit(original.report.model_bytes))
    finish_shards(folder)


def _new_tokens(original: MergedTensors, tokens: Iterable[str]) -> list[str]:
    """Return a fault in a list if the model lacks some of these tokens, or else no fault."""
    known = original.tokenizer.get_vocab()
    new = sorted(repr(token) for token in tokens if token not in known)
    fault = f"adds the tokens {some(new)}, which would change the others' outputs; {REMEDY}"
    return [fault] if new else []


def _check_descriptions(original: MergedTensors, metadata: InputMetadata) -> None:
    """Refuse inputs whose configs or tokenizers do not fit the merged model."""
    problems, base = Problems(), metadata.inputs[BASE_NAME]
    faults = differences(base.config, original.config.text_config)
    faults += base.tokenizer_info.conflicts(TokenizerInfo.of(original.tokenizer))
    problems.add(f"--base is not the base of {original.name}", faults)
    for name, model in metadata.inputs.items():
        rows, tokenizer_info = model.config.get_text_config().vocab_size, model.tokenizer_info
        problems.add(
            name,
            _new_tokens(
                original, (t for t in tokenizer_info.added if tokenizer_info.ids[t] < rows)
            ),
        )
    problems.raise_any()


def _check_weights(original: MergedTensors, pool: Pool, name: str) -> None:
    """Refuse an expert whose tensors the model has no place for, or a base that is another."""
    by_token, problems = original.architecture.vocabulary_tensors, Problems()
    # Only its weights show how many rows an adapter has.
    problems.add(name, _new_tokens(original, pool.tokenizer.get_vocab()))
    problems.raise_any()
    rows, most = pool.shapes[by_token[0]][0], original.shapes[by_token[0]][0]
    if rows > most:
        problems.add(name, [f"has {rows:,} embedding rows, but the model has {most:,}; {REMEDY}"])
    if pool.shapes.keys() - original.shapes.keys():
        fault = f"its head differs from its embedding, but the model ties the two; {REMEDY}"
        problems.add(name, [fault])
    for buffer in original.shapes.keys() - set(original.config.tensor_names):
        if not is_same_buffer(pool.experts[name].read(buffer), original.centre(buffer)):
            problems.add(name, [f"{buffer} differs, but a buffer cannot be routed"])
    problems.raise_any()
    inner = {key: shape for key, shape in original.shapes.items() if key not in by_token}
    [distance] = distances(
        StoredRoute(source=original), {BASE_NAME: pool.base}, sample_matrices(inner)
    ).values()
    if distance > MAX_DISTANCE:
        raise CheckpointError(
            f"--base is not the base of {original.name}: its weights lie {distance:.0%} of the "
            "centre's norm away from the centre"
        )


def _widened(original: MergedTensors, pool: Pool, narrow: Checkpoint) -> Widened:
    embedding = original.architecture.vocabulary_tensors[0]
    rows, most = pool.shapes[embedding][0], original.shapes[embedding][0]
    facts = {fact.name: getattr(narrow, fact.name) for fact in fields(Checkpoint)}
    if rows < most:
        facts["unknown_tokens"] = [*narrow.unknown_tokens, (rows, most)]
    return Widened(narrow=narrow, original=original, **facts)
