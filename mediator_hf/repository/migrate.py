"""Open repositories of formats 1 and 2 as if they were of the current format.

In those, an expert is a position: in parallel lists of config.json, in its router's `classes`, and
in the keys `experts.E.T.FIELD`. All tensors are in one checkpoint. Nothing here writes a file.
"""

import json
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import load_file
from torch import Tensor

from mediator_hf.notes import Note
from mediator_hf.runtime.configuration_mediator import FORMAT_VERSION, saved_deltas
from mediator_hf.runtime.errors import OptionError, RepositoryError
from mediator_hf.runtime.files import CONFIG, check_shard_ids, content_id, read_json
from mediator_hf.runtime.loading import SET_ASIDE, Load, LoadedFromRepository

EARLIER_FORMATS = (1, 2)
# For each field of an expert's record, the list that held it.
EXPERT_LISTS = {
    "name": "expert_names",
    "deltas": "deltas",
    "end_tokens": "end_tokens",
    "unknown_tokens": "unknown_tokens",
    "prompt_form": "prompt_forms",
    "sampling": "expert_sampling",
}
# Format 1 has no checksums to list its code. Later formats do, so this never needs another name.
FORMAT_1_CODE = frozenset({
    "cached_route.py", "call_inputs.py", "config_checks.py", "delta.py", "delta_factors.py",
    "delta_grid.py", "delta_int4.py", "delta_sparse.py", "delta_whole.py", "early_exit.py",
    "errors.py", "experts.py", "framing.py", "int4_kernel.py", "repository.py", "router.py",
    "router_gaussian.py", "router_mlp.py", "routes.py", "steered_modules.py", "steering.py",
    "stopping.py", "terms.py",
})  # fmt: skip
# Format 1 saved its notes as bare sentences. Each group of a pattern holds experts' names.
FORMAT_1_NOTES = {
    "low_fidelity": r"(\S+) has a fidelity",
    "confusable": r"the prompts of (\S+) and (\S+) are",
    "chat_template": r"Kept the chat template .* used by (.*);",
    "licences": r"The licences differ",
    "no_router": r"With no prompts there is no router",
    "stale_figures": r"The router's figures for earlier experts were measured before (\S+)",
    "unknown": r"(?:(?:The adapter|The tokenizer of|For the fidelity of) )?([\w-]+),? ",
}


def is_earlier_format(saved: Mapping[str, Any]) -> bool:
    """Return whether the config.json `saved` is of a format that needs migrating."""
    return saved.get("format_version") in EARLIER_FORMATS


def migrated_config(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Return a config.json of an earlier format in the current one.

    An expert's real id is a hash of tensors, so its position stands in until they are read.
    """
    config = dict(saved)
    names = config.get("expert_names")
    if not isinstance(names, list):
        raise RepositoryError("config.json: expert_names must be a list of names.")
    if config["format_version"] == 1:
        config["prompt_forms"] = [None for _ in names]
        config["expert_sampling"] = [{} for _ in names]
        config["shared_sampling"] = {}
    experts: list[dict[str, Any]] = [{"id": f"{position:016x}"} for position in range(len(names))]
    for field, key in EXPERT_LISTS.items():
        values = config.pop(key, None)
        if not isinstance(values, list) or len(values) != len(names):
            raise RepositoryError(f"config.json: {key} must have an entry for each expert.")
        for expert, value in zip(experts, values, strict=True):
            expert[field] = value
    for expert in experts:
        expert["deltas"] = _migrated_deltas(expert["deltas"], config.get("tensor_names"))
    if isinstance(config.get("router"), dict):
        config["router"] = _migrated_router(config["router"], names)
    return config | {
        "format_version": FORMAT_VERSION,
        "experts": experts,
        "shard_ids": config.get("shard_ids") or [],
        "has_checksums": bool(config.get("shard_ids")),
    }


def _migrated_deltas(specs: Any, tensor_names: Any) -> dict[str, str]:
    are_lists = isinstance(specs, list) and isinstance(tensor_names, list)
    if are_lists and [isinstance(spec, str | None) for spec in specs] == [True] * len(tensor_names):
        return saved_deltas(specs)
    raise RepositoryError("config.json: deltas must have a spec or null for each of tensor_names.")


def _migrated_router(saved: dict[str, Any], names: list[str]) -> dict[str, Any]:
    router = dict(saved)
    classes = router.pop("classes", None)
    if not isinstance(classes, list) or any(index not in range(len(names)) for index in classes):
        raise RepositoryError("config.json: router.classes must be indices of experts.")
    # A topic has its expert's name already.
    if router.get("kind") != "topic":
        router["experts"] = [names[int(index)] for index in classes]
    return router


def expert_prefix(saved: Mapping[str, Any], name: str) -> str:
    """Return how the keys of an expert's tensors start, under the old config.json `saved`."""
    return f"experts.{saved['expert_names'].index(name)}."


def centre_metadata(metadata: Mapping[str, str]) -> dict[str, str]:
    """Return a weight file's metadata without what torchao wrote of the experts and the router.

    It reads all of that for every layer, in time that grows with its square.
    """
    if "tensor_names" not in metadata:
        return dict(metadata)
    names = json.loads(metadata["tensor_names"])
    aside = {name for name in names if name.partition(".")[0] in SET_ASIDE}
    kept = {key: value for key, value in metadata.items() if key not in aside}
    return kept | {"tensor_names": json.dumps([name for name in names if name not in aside])}


class LoadsEarlierFormats(LoadedFromRepository):
    """Fills a model from files of an earlier format. In memory it is then like any other."""

    def _earlier_config(self) -> dict[str, Any] | None:
        """Return the source's config.json, if it is of an earlier format."""
        path = Path(self.source_folder or "", CONFIG)
        return saved if path.exists() and is_earlier_format(saved := read_json(path)) else None

    def _open_files(self, load: Load, load_config: Any) -> None:
        if self._earlier_config() is None:
            super()._open_files(load, load_config)
            return
        if self._is_paged:
            raise OptionError(
                "expert_memory needs a file for each expert, which a model of format 1 or 2 lacks. "
                "Load it without that, and write a copy with save_pretrained()."
            )
        check_shard_ids(dict.fromkeys(self.centre_files), self.config.shard_ids)
        self._keys_to_ignore_on_load_unexpected: set[str] = {
            *(self._keys_to_ignore_on_load_unexpected or ()),
            *(rf"^(backbone\.)?{name}\." for name in SET_ASIDE),
        }
        if metadata := getattr(load_config.hf_quantizer, "metadata", None):
            load_config.hf_quantizer.metadata = centre_metadata(metadata)

    def _stored_tensors(self) -> Iterator[tuple[str, Tensor]]:
        if (saved := self._earlier_config()) is None:
            yield from super()._stored_tensors()
            return
        ids = {expert_prefix(saved, expert.name): expert.id for expert in self.config.experts}
        for path in self.centre_files:
            for key, tensor in load_file(path).items():
                if (start := re.match(r"experts\.\d+\.", key)) and start[0] in ids:
                    yield f"experts.{ids[start[0]]}.{key[start.end() :]}", tensor
                elif key.partition(".")[0] in SET_ASIDE:
                    yield key, tensor

    def _fill_and_check(self, load: Load, info: dict[str, Any]) -> None:
        super()._fill_and_check(load, info)
        if self._earlier_config() is None:
            return
        stored: dict[str, dict[str, Tensor]] = {expert.id: {} for expert in self.config.experts}
        for key, tensor in self._stored_tensors():
            if key.startswith("experts."):
                _, stand_in, field = key.split(".", 2)
                stored[stand_in][field] = tensor
        ids = {
            stand_in: content_id(sorted(tensors.items())) for stand_in, tensors in stored.items()
        }
        for expert in self.config.experts:
            self.config.change_expert(expert.name, id=ids[expert.id])
        store = self.experts
        store._modules = {ids[stand_in]: deltas for stand_in, deltas in store._modules.items()}
        store.ids = [expert.id for expert in self.config.experts]


def format_1_code(names: Collection[str]) -> set[str]:
    """Return format 1's code among `names`. A few alone, such as router.py, are the owner's."""
    found = FORMAT_1_CODE.intersection(names)
    return set(found) if 2 * len(found) > len(FORMAT_1_CODE) else set()


def classified(text: str, experts: list[str]) -> Note:
    """Return a sentence of a format 1 report as a note, with its kind and its `experts`."""
    for kind, pattern in FORMAT_1_NOTES.items():
        if found := re.match(pattern, text):
            named = [name for group in found.groups() for name in group.split(", ")]
            return Note(text, kind, tuple(name for name in named if name in experts))
    return Note(text)
