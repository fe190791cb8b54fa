"""Load the config and the tokenizer of each input, and collect what is wrong with them."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import partial

from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from mediator_hf.notes import Note
from mediator_hf.runtime.errors import CheckpointError

from .adapters.options import AdapterOptions, parse_adapter_options
from .input_model import BASE, InputModel, load_generation_config
from .model.composite import causal_config
from .model.configs import differences, load_config
from .model.custom_code import custom_code_notes
from .parents import Parent, lineage, on_input, parent_of, parents_first
from .problems import Problems, reading
from .sources import Source, locate
from .tokenizers.files import load_on_parent, load_tokenizer
from .tokenizers.info import TokenizerInfo
from .tokenizers.splitting import appends_end_token, other_readings, respelt_start
from .watching import WatchedFiles, tokenizer_digest

# This is what is known of a tokenizer, and a function that loads it.
LoadedTokenizer = tuple[TokenizerInfo, Callable[[], PreTrainedTokenizerBase]]


class InputLoader:
    """This loads what it can of each input, so that one run finds every problem.

    Call `locate` for each input and then `load`. Only the inputs with nothing missing reach
    `inputs`.
    """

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
        self._tokenizers: dict[Hashable, LoadedTokenizer | None] = {}
        self._parents: dict[str | None, Parent] = {}

    def locate(self, name: str, spec: str) -> None:
        """Find an input's folder or Hub repository, and start to watch its files."""
        with self.problems.of(name):
            self.files[name] = WatchedFiles(name, locate(spec, with_code=self.trust_remote_code))
            self.sources[name] = self.files[name].source

    def load(self, names: list[str]) -> None:
        """Load the named inputs that were located. The base must come first."""
        for name in filter(self.sources.__contains__, names):
            self._load_config(name, self.sources[name])
        parents = dict.fromkeys(self.configs, BASE)
        for name in self.adapters:
            with self.problems.of(name):
                parents[name] = self._parent(name)
        for name in parents_first(parents):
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
                self.notes += custom_code_notes(name, source, self.configs[name], base)
            if name in self.adapter_base and name in self.configs:
                raise CheckpointError("is a full model, but --adapter-base is for adapters")
        if name in self.configs and BASE in self.configs:
            with self.problems.of(name):
                self.problems.add(name, differences(self.configs[name], self.configs[BASE]))

    def _load_input(self, name: str, source: Source, parent_name: str) -> None:
        """Add an input to `inputs`, unless its parent or the base could not be loaded.

        It inherits whichever tokenizer files it lacks. An adapter inherits its configs too.
        """
        base, parent = self.inputs.get(BASE), self.inputs.get(parent_name)
        adapter = self.adapters.get(name)
        if not adapter:
            config, saved = self.configs[name], self.saved_configs[name]
        elif parent:
            config, saved = parent.config, parent.saved_config
        else:
            return
        # Trainers save the same tokenizer beside each adapter, and loading one is slow.
        key = (parent_name, tokenizer_digest(source)) if adapter else name
        if key not in self._tokenizers:
            self._tokenizers[key] = self._load_tokenizer(name, parent, config, saved)
        if (loaded := self._tokenizers[key]) is None:
            return
        tokenizer_info, load = loaded
        if base and parent and tokenizer_info is not parent.tokenizer_info:
            self.problems.add(name, tokenizer_info.conflicts(base.tokenizer_info))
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

    def _load_tokenizer(
        self,
        name: str,
        parent: InputModel | None,
        config: PreTrainedConfig,
        saved: PreTrainedConfig,
    ) -> LoadedTokenizer | None:
        """Describe an input's tokenizer, unless its parent or the base could not be loaded."""
        source, trusted = self.sources[name], self.trust_remote_code
        load = partial(load_tokenizer, source, saved, trusted)
        if (tokenizer := load()) is None and parent:
            load = partial(load_on_parent, source, parent.load_tokenizer, saved, trusted)
            tokenizer = load()
        if name == BASE:
            if tokenizer is None:
                raise CheckpointError("has no tokenizer files")
            self.base_tokenizer = tokenizer
            return TokenizerInfo.of(tokenizer), load
        if BASE not in self.inputs or parent is None:
            return None
        if tokenizer is None:
            return parent.tokenizer_info, parent.load_tokenizer
        return self._compare_tokenizer(tokenizer, self.inputs[BASE].tokenizer_info, config), load

    def _compare_tokenizer(
        self, tokenizer: PreTrainedTokenizerBase, base: TokenizerInfo, config: PreTrainedConfig
    ) -> TokenizerInfo:
        """Describe an expert's tokenizer, with the ways in which it differs from the base's."""
        info = TokenizerInfo.of(tokenizer, base)
        shared = {text for text in info.added | base.added if text in info.ids and text in base.ids}
        with reading("the tokenizer"):
            rows = config.get_text_config().vocab_size
            respelt = respelt_start(tokenizer, self.base_tokenizer, rows)
            return replace(
                info,
                readings=other_readings(tokenizer, self.base_tokenizer, shared, respelt),
                respelt=respelt,
                appends_end_token=appends_end_token(tokenizer, self.base_tokenizer),
            )

    def _parent(self, name: str) -> str:
        """Return the input that an adapter changes, as the user chose or as its config says."""
        if name in self.adapter_base:
            if name in lineage(name, self.adapter_base):
                raise CheckpointError("--adapter-base leads from it back to itself")
            found = on_input(self.adapter_base[name])
        else:
            found = self._claimed_parent(name, self.adapters[name].base)
        self.notes += found.notes(name)
        return found.settled(name)

    def _claimed_parent(self, name: str, claim: str | None) -> Parent:
        """Look into each claim once, since that may compare two whole models."""
        if claim and self.sources[name].is_named(claim):
            return parent_of(claim, {n: s for n, s in self.sources.items() if n != name})
        if claim not in self._parents:
            self._parents[claim] = parent_of(claim, self.sources)
        return self._parents[claim]
