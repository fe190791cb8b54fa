"""Every check that needs only configs and tokenizers, run before any weights are fetched."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from mediator_hf.notes import Note

from ..runtime.errors import CheckpointError, OptionError
from .adapter_options import AdapterOptions, parse_adapter_options
from .architecture import Architecture, largest_layer_bytes, total_bytes
from .configs import differences, load_config
from .conversation import chat_templates, choose_template
from .members import BASE, Member, agreed_base, load_generation_config
from .problems import Problems, reading
from .sources import Source, locate
from .tokenizer_info import TokenizerInfo, load_tokenizer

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
    members: dict[str, Member] = field(repr=False)  # the base first
    architecture: Architecture = field(repr=False)
    base_tokenizer: PreTrainedTokenizerBase = field(repr=False)

    @property
    def folders(self) -> list[Path]:
        return [member.source.folder for member in self.members.values()]

    def chat_template(self, name: str) -> str | None:
        return chat_templates(
            self.members[name].tokenizer_info, self.members[BASE].tokenizer_info
        ).get("default")


def read_metadata(
    base: str | None,
    experts: Mapping[str, str],
    *,
    trust_remote_code: bool = False,
    chat_template_from: str | None = None,
    dtype: str | None = None,
) -> InputMetadata:
    """Check the inputs against each other. One CheckpointError lists every problem."""
    if dtype is not None and dtype not in DTYPES:
        raise OptionError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")
    if BASE in experts:
        raise OptionError(f"an expert cannot be called {BASE!r}")
    inputs = _Inputs(trust_remote_code)
    for name, spec in experts.items():
        inputs.locate(name, str(spec))
    notes = []
    if base is None:
        with inputs.problems.of(BASE):
            base = agreed_base(inputs.sources)
            notes.append(Note("The base was taken from the experts' metadata.", "inferred_base"))
    if base is not None:
        inputs.locate(BASE, str(base))
    inputs.load([BASE, *experts])

    problems, members = inputs.problems, inputs.members
    if BASE in members:
        with problems.of(BASE), reading("the architecture"):
            architecture = Architecture(members[BASE].config)
        if chat_template_from not in experts.keys() - members.keys():
            with problems.of("--chat-template-from"):
                template_owner, template_notes = choose_template(members, chat_template_from)
    problems.raise_any()

    config = members[BASE].config
    shapes = architecture.shapes(
        max(member.config.get_text_config().vocab_size for member in members.values()),
        tied=all(getattr(m.config, "tie_word_embeddings", False) for m in members.values()),
    )
    chosen_dtype = DTYPES[dtype] if dtype else None
    downloads = {m.source.folder: m.source.download_bytes() for m in members.values()}
    return InputMetadata(
        config=config,
        base_source=str(base),
        model_bytes=total_bytes(shapes, chosen_dtype or config.dtype or torch.float32),
        largest_layer_bytes=largest_layer_bytes(shapes),
        download_bytes=sum(downloads.values()),
        adapters=set(inputs.adapters),
        notes=[*notes, *template_notes, *inputs.notes],
        dtype=chosen_dtype,
        template_owner=template_owner,
        members={name: members[name] for name in (BASE, *experts)},
        architecture=architecture,
        base_tokenizer=inputs.base_tokenizer,
    )


class _Inputs:
    """Loads what it can of each input. Only those with nothing missing become members."""

    def __init__(self, trust_remote_code: bool) -> None:
        self.trust_remote_code = trust_remote_code
        self.problems = Problems()
        self.notes: list[Note] = []
        self.sources: dict[str, Source] = {}
        self.configs: dict[str, PreTrainedConfig] = {}
        self.adapters: dict[str, AdapterOptions] = {}
        self.members: dict[str, Member] = {}
        self.base_tokenizer: PreTrainedTokenizerBase = None

    def locate(self, name: str, spec: str) -> None:
        with self.problems.of(name):
            self.sources[name] = locate(spec, with_code=self.trust_remote_code)

    def load(self, names: list[str]) -> None:
        for name in filter(self.sources.__contains__, names):
            self._load_config(name, self.sources[name])
        # Adapters come last, since they inherit from a full checkpoint.
        for name in [*self.configs, *self.adapters]:
            with self.problems.of(name):
                self._load_member(name, self.sources[name])
        if BASE in self.members:
            # Keep the user's order, which breaks ties between chat templates.
            self.members = {name: self.members[name] for name in names if name in self.members}

    def _load_config(self, name: str, source: Source) -> None:
        with self.problems.of(name):
            source.weight_files()
        with self.problems.of(name):
            if source.is_adapter and name == BASE:
                raise CheckpointError("is an adapter; the base must be a full model")
            if source.is_adapter:
                self.adapters[name] = parse_adapter_options(source.json("adapter_config.json"))
            elif "config.json" in source.sizes or not self.problems.blames(name):
                self.configs[name] = load_config(source)
                if source.json("config.json").get("auto_map"):
                    self.notes.append(
                        Note(
                            f"{name} ships its own modelling code; the stock class was used.",
                            "own_code",
                            [name],
                        )
                    )
        if name in self.configs and BASE in self.configs:
            self.problems.add(name, differences(self.configs[name], self.configs[BASE]))

    def _load_member(self, name: str, source: Source) -> None:
        parent_name = self._parent(name)
        config = self.configs.get(name) or self.configs.get(parent_name)
        if config is None:
            return
        tokenizer = load_tokenizer(source, config, self.trust_remote_code)
        base, parent = self.members.get(BASE), self.members.get(parent_name)
        if name == BASE:
            if tokenizer is None:
                raise CheckpointError("has no tokenizer files")
            self.base_tokenizer, tokenizer_info = tokenizer, TokenizerInfo.of(tokenizer)
        elif base is None or parent is None:
            return
        elif tokenizer is None:
            tokenizer_info = parent.tokenizer_info
        else:
            tokenizer_info = TokenizerInfo.of(tokenizer, base.tokenizer_info)
            self.problems.add(name, tokenizer_info.conflicts(base.tokenizer_info))
            if tokenizer_info.probe != base.tokenizer_info.probe:
                self.notes.append(
                    Note(
                        f"The tokenizer of {name} splits or frames text differently from the "
                        "base's, which was kept.",
                        "tokenizer",
                        [name],
                    )
                )
        if parent and name in self.adapters and "generation_config.json" not in source.sizes:
            generation_config = parent.generation_config
        else:
            generation_config = load_generation_config(source, config)
        adapter = self.adapters.get(name)
        self.members[name] = Member(
            source, config, tokenizer_info, generation_config, adapter, parent_name
        )

    def _parent(self, name: str) -> str:
        """The full checkpoint that an adapter says it was trained on, or else the base."""
        claim = self.adapters[name].base if name in self.adapters else None
        if claim is None:
            return BASE
        parent = next((full for full in self.configs if self.sources[full].is_named(claim)), None)
        if parent is None:
            self.notes.append(
                Note(
                    f"The adapter {name} gives its base under another name. It was applied to this "
                    "base, which is right only if the two are the same model.",
                    "adapter_base",
                    [name],
                )
            )
        elif parent != BASE:
            self.notes.append(
                Note(
                    f"The adapter {name} was applied to {parent}, its own base.",
                    "adapter_base",
                    [name],
                )
            )
        return parent or BASE
