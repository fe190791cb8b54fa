"""The files around a merged model: checking what was loaded, and carrying the rest along."""

import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers.utils
from transformers.modeling_utils import load_state_dict
from transformers.utils import cached_file

from .configuration_mediator import MediatorConfig
from .errors import MediatorError, RepositoryError

INDEX = "model.safetensors.index.json"
GENERATION_CONFIG = "generation_config.json"
CARD = "README.md"
NAMED_TEMPLATES = "additional_chat_templates"
COMPANIONS = (
    CARD,
    "recipe.yaml",
    "report.json",
    "conflict.png",
    "bytes.png",
    "chat_template.jinja",
    "expert_chat_templates.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
)
# Every copy of the weights takes these along, an export too.
TOKENIZER_FILES = (
    "tokenizer*",
    "tokenization*.py",
    "*.model",
    "*.tiktoken",
    "vocab.*",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "additional_chat_templates/*",
)
LICENCE_FILES = ("LICEN[CS]E*", "NOTICE*")
# With those that describe the merge: all but the weights, the code and the two configs.
SIDE_FILES = (
    CARD,
    "recipe.yaml",
    "report.json",
    "conflict.png",
    "bytes.png",
    "expert_chat_templates.json",
    *TOKENIZER_FILES,
    *LICENCE_FILES,
)
LOCATION_ARGUMENTS = ("cache_dir", "local_files_only", "revision", "subfolder", "token")


def copy_files(patterns: Iterable[str], source: Path, target: Path) -> None:
    for path in {path for pattern in patterns for path in source.glob(pattern) if path.is_file()}:
        copy = target / path.relative_to(source)
        if copy.resolve() != path.resolve():
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)


class Origin:
    """Where a model was loaded from."""

    def __init__(self, source: Any, arguments: dict[str, Any]) -> None:
        self.source = str(Path(source).resolve() if Path(source).is_dir() else source)
        self.arguments = {key: arguments[key] for key in LOCATION_ARGUMENTS if key in arguments}

    def find(self, name: str) -> Path | None:
        if Path(self.source).is_absolute() and not Path(self.source).is_dir():
            return None
        found = cached_file(
            self.source, name, _raise_exceptions_for_missing_entries=False, **self.arguments
        )
        return Path(found) if found else None

    def companions(self) -> list[str]:
        """The files that may go with the model, such as a chat template for tool use."""
        if Path(self.source).is_absolute():
            folder = Path(self.source, self.arguments.get("subfolder") or "", NAMED_TEMPLATES)
            names = [path.name for path in folder.glob("*.jinja")]
        else:
            arguments = {"local_files_only": False} | self.arguments
            arguments.pop("subfolder", None)
            names = transformers.utils.list_repo_templates(self.source, **arguments)
        stems = (name.removesuffix(".jinja") for name in names)
        return [*COMPANIONS, *(f"{NAMED_TEMPLATES}/{stem}.jinja" for stem in stems)]

    def copy(self, names: Iterable[str], folder: Path) -> None:
        for name in names:
            if (found := self.find(name)) and found.resolve() != (folder / name).resolve():
                (folder / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(found, folder / name)

    def check_json(self, name: str) -> dict[str, Any]:
        """The contents of a file that must be there. transformers would do without some."""
        if (path := self.find(name)) is None:
            raise RepositoryError(f"The repository is damaged: {name} is missing.")
        try:
            contents = json.loads(path.read_bytes())
        except ValueError as error:
            raise RepositoryError(f"The repository is damaged: {name}: {error}") from error
        if not isinstance(contents, dict):
            raise RepositoryError(f"The repository is damaged: {name} holds no JSON object.")
        return contents

    def check_local_files(self) -> None:
        """Look only at what is already on this machine: nothing is downloaded to explain."""
        local = Origin(self.source, self.arguments | {"local_files_only": True})
        try:
            config = local.find("config.json")
        except (OSError, ValueError):
            config = None
        if config is None:
            return
        if (config.parent / GENERATION_CONFIG).exists():
            local.check_json(GENERATION_CONFIG)
        shards = sorted(config.parent.glob("*.safetensors"))
        if (config.parent / INDEX).exists() or any("-of-" in shard.name for shard in shards):
            index = local.check_json(INDEX)
            if not {"metadata", "weight_map"} <= index.keys():
                raise RepositoryError(f"The repository is damaged: {INDEX} lists no tensors.")
        for shard in shards:
            try:
                load_state_dict(str(shard), map_location="meta")
            except Exception as error:
                raise RepositoryError(f"{shard.name} is truncated or damaged: {error}") from error

    def stored_shapes(self) -> dict[str, Any]:
        single = self.find("model.safetensors")
        names = () if single else set(self.check_json(INDEX)["weight_map"].values())
        shapes: dict[str, Any] = {}
        for shard in [single] if single else map(self.find, names):
            headers = load_state_dict(str(shard), map_location="meta")
            shapes |= {key: tensor.shape for key, tensor in headers.items()}
        return shapes

    @contextmanager
    def naming_damage(self) -> Iterator[None]:
        """The errors of json and safetensors do not say which file they are about."""
        try:
            yield
        except MediatorError:
            raise
        except Exception as error:
            self.check_local_files()
            if isinstance(error, OSError):
                raise RepositoryError(str(error)) from error
            raise


@contextmanager
def reading_config(field: str) -> Iterator[None]:
    """Around code that builds modules from a field of the config."""
    try:
        yield
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise RepositoryError(f"config.json: {field} does not fit this model: {error!r}") from error


def name_in_card(folder: Path, repo_id: str) -> None:
    """Make the card's usage example load the repository that it is published in."""
    if (card := folder / CARD).exists():
        text = card.read_text(encoding="utf-8")
        card.write_text(text.replace('"path/to/this-model"', json.dumps(repo_id)), encoding="utf-8")


def describe_key(key: str, config: MediatorConfig) -> str:
    kind, *indices = key.split(".")
    try:
        expert, tensor = config.expert_names[int(indices[0])], config.tensor_names[int(indices[1])]
    except (IndexError, ValueError):
        return key
    return f"{key} (the delta of {expert!r} for {tensor})" if kind == "experts" else key


def check_loaded(model: Any, loading_info: dict[str, Any], origin: Origin) -> None:
    """transformers only warns about these, and leaves the tensors uninitialised."""
    faults = dict.fromkeys(loading_info["missing_keys"], "is missing")
    faults |= dict.fromkeys(loading_info["unexpected_keys"], "is not part of this model")
    mismatched = list(loading_info["mismatched_keys"])
    # It does not even look at the shapes of those that it leaves on disk.
    if on_disk := {key: value.shape for key, value in model.named_parameters() if value.is_meta}:
        stored = origin.stored_shapes()
        mismatched += [(k, stored[k], s) for k, s in on_disk.items() if stored.get(k, s) != s]
    for key, found, expected in mismatched:
        faults[key] = f"has the shape {list(found)}, not {list(expected)}"
    if not faults:
        for key, module in model.experts.named_modules(prefix="experts"):
            if hasattr(module, "damage") and (damage := module.damage()):
                faults[key] = f"is damaged: {damage}"
        for key, buffer in model.router.named_buffers("router") if model.router else ():
            if buffer.isnan().any():
                faults[key] = "holds NaN"
    if faults:
        listed = [f"{describe_key(key, model.config)} {faults[key]}" for key in sorted(faults)[:3]]
        more = f"; and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise RepositoryError(f"The repository is damaged: {'; '.join(listed)}{more}.")
