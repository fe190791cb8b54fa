"""Every check that needs only configs and tokenizers, run before any weights are fetched."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from mediator_hf.notes import Note
from mediator_hf.runtime.errors import CheckpointError, OptionError

from .adapters.options import AdapterOptions, parse_adapter_options
from .input_model import BASE, InputModel, load_generation_config
from .model.architecture import Architecture, largest_layer_bytes, total_bytes
from .model.composite import causal_config, is_composite, towers
from .model.configs import differences, load_config
from .model.custom_code import own_code_notes
from .parents import agreed_base, check_adapter_bases, lineage, parent_notes, parent_of
from .problems import Problems, reading
from .sources import Source, locate
from .tokenizers.conversation import chat_templates, choose_template
from .tokenizers.files import load_on_parent, load_tokenizer
from .tokenizers.info import TokenizerInfo, appends_end_token, other_readings, respelt_start
from .tokenizers.shared import added_word_notes, choose_tokenizer, end_token_notes
from .watching import WatchedFiles

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


@dataclass(frozen=True)
class InputMetadata:
    """Inputs that fit together as far as can be told without weights. Sizes are estimates."""

    config: PreTrainedConfig
    base_source: str
    model_bytes: int
    largest_layer_bytes: int
    download_bytes: int
    adapters: set[str]
    notes: list[Note]
    dtype: torch.dtype | None
    template_owner: str
    inputs: dict[str, InputModel] = field(repr=False)  # the base first
    architecture: Architecture = field(repr=False)
    # The merged tokenizer starts from this one, which has the ids of the base's.
    base_tokenizer: PreTrainedTokenizerBase = field(repr=False)

    @property
    def members(self) -> dict[str, InputModel]:
        return self.inputs

    @property
    def folders(self) -> list[Path]:
        return [model.source.folder for model in self.inputs.values()]

    @property
    def files(self) -> list[WatchedFiles]:
        return [model.files for model in self.inputs.values()]

    @property
    def adapters_of_base(self) -> list[Source]:
        """An adapter of another model is as far from the base as that model."""
        return [own.source for own in self.inputs.values() if own.adapter and own.parent == BASE]

    @property
    def full_rank_experts(self) -> int:
        return len(self.inputs) - 1 - len(self.adapters_of_base)

    def chat_template(self, name: str) -> str | None:
        return chat_templates(
            self.inputs[name].tokenizer_info, self.inputs[BASE].tokenizer_info
        ).get("default")


def read_metadata(
    base: str | None,
    experts: Mapping[str, str],
    *,
    trust_remote_code: bool = False,
    chat_template_from: str | None = None,
    dtype: str | None = None,
    adapter_base: Mapping[str, str] | None = None,
    keep_tokenizer: bool = False,
) -> InputMetadata:
    """Check the inputs against each other. One CheckpointError lists every problem.

    With `keep_tokenizer`, text is split as the base does even if no expert does so.
    """
    if dtype is not None and dtype not in DTYPES:
        raise OptionError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")
    if BASE in experts:
        raise OptionError(f"an expert cannot be called {BASE!r}")
    adapter_base = adapter_base or {}
    check_adapter_bases(adapter_base, experts)
    loader = _InputLoader(trust_remote_code, adapter_base)
    for name, spec in experts.items():
        loader.locate(name, str(spec))
    notes = []
    if base is None:
        with loader.problems.of(BASE):
            base = agreed_base(loader.sources, adapter_base)
            notes.append(Note("The base was taken from the experts' metadata.", "inferred_base"))
    if base is not None:
        loader.locate(BASE, str(base))
    loader.load([BASE, *experts])

    problems, inputs = loader.problems, loader.inputs
    if BASE in inputs:
        with problems.of(BASE), reading("the architecture"):
            architecture = Architecture(inputs[BASE].config)
        if chat_template_from not in experts.keys() - inputs.keys():
            with problems.of("--chat-template-from"):
                template_owner, template_notes = choose_template(inputs, chat_template_from)
    problems.raise_any()

    tokenizer, tokenizer_notes = choose_tokenizer(inputs, loader.base_tokenizer, keep_tokenizer)
    tokenizer_notes += added_word_notes(inputs, loader.base_tokenizer) + end_token_notes(inputs)
    config = inputs[BASE].config
    shapes = architecture.shapes(
        max(model.config.get_text_config().vocab_size for model in inputs.values()),
        tied=all(getattr(m.config, "tie_word_embeddings", False) for m in inputs.values()),
    )
    chosen_dtype = DTYPES[dtype] if dtype else None
    downloads = {m.source.folder: m.source.download_bytes() for m in inputs.values()}
    return InputMetadata(
        config=config,
        base_source=str(base),
        model_bytes=total_bytes(shapes, chosen_dtype or config.dtype or torch.float32),
        largest_layer_bytes=largest_layer_bytes(shapes),
        download_bytes=sum(downloads.values()),
        adapters=set(loader.adapters),
        notes=[*notes, *template_notes, *loader.notes, *tokenizer_notes, *_tower_notes(inputs)],
        dtype=chosen_dtype,
        template_owner=template_owner,
        inputs={name: inputs[name] for name in (BASE, *experts)},
        architecture=architecture,
        base_tokenizer=tokenizer,
    )


def _tower_notes(inputs: Mapping[str, InputModel]) -> list[Note]:
    owners = [n for n, m in inputs.items() if is_composite(m.saved_config) and not m.adapter]
    return [
        Note(
            f"Only the language model was merged. The merge leaves out the "
            f"{towers(inputs[name].saved_config)} of {'the base' if name == BASE else name}, and "
            "so reads text only.",
            "tower_left_out",
            [] if name == BASE else [name],
        )
        for name in ([BASE] if BASE in owners else owners)
    ]


class _InputLoader:
    """Loads what it can of each input. Only those with nothing missing become inputs."""

    def __init__(self, trust_remote_code: bool, adapter_base: Mapping[str, str]) -> None:
        self.trust_remote_code, self.adapter_base = trust_remote_code, adapter_base
        self.problems = Problems()
        self.notes: list[Note] = []
        self.sources: dict[str, Source] = {}
        self.files: dict[str, WatchedFiles] = {}
        self.saved_configs: dict[str, PreTrainedConfig] = {}
        self.configs: dict[str, PreTrainedConfig] = {}
        self.adapters: dict[str, AdapterOptions] = {}
        self.inputs: dict[str, InputModel] = {}
        self.base_tokenizer: PreTrainedTokenizerBase = None

    def locate(self, name: str, spec: str) -> None:
        with self.problems.of(name):
            self.files[name] = WatchedFiles(name, locate(spec, with_code=self.trust_remote_code))
            self.sources[name] = self.files[name].source

    def load(self, names: list[str]) -> None:
        for name in filter(self.sources.__contains__, names):
            self._load_config(name, self.sources[name])
        parents = dict.fromkeys(self.configs, BASE)
        for name in self.adapters:
            with self.problems.of(name):
                parents[name] = self._parent(name)
        # Each inherits from its parent, so that comes first.
        for name in sorted(parents, key=lambda name: len(lineage(name, parents))):
            with self.problems.of(name):
                self._load_input(name, self.sources[name], parents[name])
        if BASE in self.inputs:
            # Keep the user's order, which breaks ties between chat templates.
            self.inputs = {name: self.inputs[name] for name in names if name in self.inputs}

    def _load_config(self, name: str, source: Source) -> None:
        with self.problems.of(name):
            source.weight_files()
        with self.problems.of(name):
            if source.is_adapter and name == BASE:
                raise CheckpointError("is an adapter; the base must be a full model")
            if source.is_adapter:
                self.adapters[name] = parse_adapter_options(source.json("adapter_config.json"))
            elif "config.json" in source.sizes or not self.problems.blames(name):
                self.saved_configs[name] = load_config(source)
                self.configs[name] = causal_config(self.saved_configs[name])
                base = self.sources[BASE] if BASE in self.configs else None
                self.notes += own_code_notes(name, source, self.configs[name], base)
            if name in self.adapter_base and name in self.configs:
                raise CheckpointError("is a full model, but --adapter-base is for adapters")
        if name in self.configs and BASE in self.configs:
            with self.problems.of(name):
                self.problems.add(name, differences(self.configs[name], self.configs[BASE]))

    def _load_input(self, name: str, source: Source, parent_name: str) -> None:
        base, parent = self.inputs.get(BASE), self.inputs.get(parent_name)
        adapter = self.adapters.get(name)
        if not adapter:
            config, saved = self.configs[name], self.saved_configs[name]
        elif parent:
            config, saved = parent.config, parent.saved_config
        else:
            return
        load = partial(load_tokenizer, source, saved, self.trust_remote_code)
        if (tokenizer := load()) is None and parent:
            load = partial(
                load_on_parent, source, parent.load_tokenizer, saved, self.trust_remote_code
            )
            tokenizer = load()
        if name == BASE:
            if tokenizer is None:
                raise CheckpointError("has no tokenizer files")
            self.base_tokenizer, tokenizer_info = tokenizer, TokenizerInfo.of(tokenizer)
        elif base is None or parent is None:
            return
        elif tokenizer is None:
            tokenizer_info, load = parent.tokenizer_info, partial(parent.load_tokenizer)
        else:
            tokenizer_info = self._compared(name, tokenizer, base.tokenizer_info, config)
        if parent and adapter and "generation_config.json" not in source.sizes:
            generation_config = parent.generation_config
        else:
            generation_config = load_generation_config(source, saved)
        self.inputs[name] = InputModel(
            self.files[name],
            config,
            saved,
            tokenizer_info,
            load,
            generation_config,
            adapter,
            parent_name,
        )

    def _compared(
        self,
        name: str,
        tokenizer: PreTrainedTokenizerBase,
        base: TokenizerInfo,
        config: PreTrainedConfig,
    ) -> TokenizerInfo:
        own = TokenizerInfo.of(tokenizer, base)
        self.problems.add(name, own.conflicts(base))
        shared = {text for text in own.added | base.added if text in own.ids and text in base.ids}
        with reading("the tokenizer"):
            rows = config.get_text_config().vocab_size
            respelt = respelt_start(tokenizer, self.base_tokenizer, rows)
            return replace(
                own,
                readings=other_readings(tokenizer, self.base_tokenizer, shared, respelt),
                respelt=respelt,
                appends_end_token=appends_end_token(tokenizer, self.base_tokenizer),
            )

    def _parent(self, name: str) -> str:
        if name in self.adapter_base:
            if name in lineage(name, self.adapter_base):
                raise CheckpointError("--adapter-base leads from it back to itself")
            parent = self.adapter_base[name]
            notes = parent_notes(name, parent)
        else:
            parent, notes = parent_of(name, self.adapters[name].base, self.sources)
        self.notes += notes
        return parent
