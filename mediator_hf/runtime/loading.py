"""The files around a merged model: finding them, and checking what was loaded."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import is_offline_mode, snapshot_download
from transformers import AutoTokenizer, PreTrainedModel
from transformers.modeling_utils import load_state_dict
from transformers.utils import cached_file

from .configuration_mediator import SETTINGS, MediatorConfig
from .errors import MediatorError, OptionError, RepositoryError
from .files import (  # noqa: F401
    CARD,
    GENERATION_CONFIG,
    INDEX,
    LICENCE_FILES,
    PICTURES,
    REPORT,
    SHARDS,
    SIDE_FILES,
    TOKENIZER_FILES,
    WEIGHTS,
    copy_files,
)
from .placement import LOADING, check_arguments, loading
from .shard_ids import check_shard_ids
from .versions import unsupported_loading
from .wrappers import check_quantizer


def local_folder(source: Any, arguments: dict[str, Any]) -> Path:
    """Where the repository's files are on this machine. Nothing is downloaded."""
    if Path(source).is_dir():
        return Path(source, arguments.get("subfolder") or "").resolve()
    location = {key: arguments.get(key) for key in ("cache_dir", "revision", "subfolder")}
    for name in ("config.json", INDEX, WEIGHTS):
        with suppress(OSError, ValueError):
            if found := cached_file(source, name, local_files_only=True, **location):
                return Path(found).parent.resolve()
    raise FileNotFoundError(f"{source} is neither a folder nor in the Hub cache.")


def fetch_side_files(source: Any, arguments: dict[str, Any], folder: Path) -> str | None:
    """Download them beside the weights, so that saving needs neither the Hub nor a token.

    Return the cause of a failure, which matters only if the model is saved.
    """
    if Path(source).is_dir() or arguments.get("local_files_only") or is_offline_mode():
        return None
    subfolder = Path(arguments.get("subfolder") or "")
    location: dict[str, Any] = {key: arguments.get(key) for key in ("cache_dir", "token")}
    # The cache names each snapshot's folder after its commit.
    location["revision"] = folder.parts[-1 - len(subfolder.parts)]
    try:
        patterns = [(subfolder / pattern).as_posix() for pattern in SIDE_FILES]
        snapshot_download(str(source), allow_patterns=patterns, **location)
    except Exception as error:  # The client's errors share no base class.
        # A mirror may serve files that it cannot list, and the model reads prompts with these.
        for name in ("tokenizer_config.json", "tokenizer.json", "chat_template.jinja"):
            with suppress(OSError):
                cached_file(source, (subfolder / name).as_posix(), **location)
        return str(error)
    return None


def weight_files(folder: Path) -> list[Path]:
    return [folder / WEIGHTS] if (folder / WEIGHTS).exists() else sorted(folder.glob(SHARDS))


def read_json(path: Path) -> dict[str, Any]:
    """The contents of a file that must be there. transformers would do without some."""
    if not path.is_file():
        raise RepositoryError(f"The repository is damaged: {path.name} is missing.")
    try:
        contents = json.loads(path.read_bytes())
    except ValueError as error:
        raise RepositoryError(f"The repository is damaged: {path.name}: {error}") from error
    if not isinstance(contents, dict):
        raise RepositoryError(f"The repository is damaged: {path.name} holds no JSON object.")
    return contents


def load_tokenizer(folder: Path, config: MediatorConfig, arguments: dict[str, Any]) -> Any:
    # Without this file, transformers may make up an empty tokenizer.
    read_json(folder / "tokenizer_config.json")
    trusted = bool(arguments.get("trust_remote_code"))
    try:
        return AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=trusted)
    except Exception as error:  # tokenizers raises nothing narrower
        raise RepositoryError(f"cannot read the tokenizer of {folder}: {error}") from error


def stored_shapes(folder: Path) -> dict[str, Any]:
    """Reads the header of each weight file that is there."""
    names = [WEIGHTS]
    if not (folder / WEIGHTS).exists() and any(folder.glob("model*.safetensors*")):
        index = read_json(folder / INDEX)
        if "metadata" not in index or not isinstance(index.get("weight_map"), dict):
            raise RepositoryError(f"The repository is damaged: {INDEX} lists no tensors.")
        names = sorted(set(index["weight_map"].values()))
    shapes: dict[str, Any] = {}
    for name in (name for name in names if (folder / name).exists()):
        try:
            headers = load_state_dict(str(folder / name), map_location="meta")
        except Exception as error:
            raise RepositoryError(f"{name} is truncated or damaged: {error}") from error
        shapes |= {key: tensor.shape for key, tensor in headers.items()}
    return shapes


@contextmanager
def naming_damage(source: Any, arguments: dict[str, Any]) -> Iterator[None]:
    """The errors of json and safetensors do not say which file they are about."""
    try:
        yield
    except MediatorError:
        raise
    except Exception as error:
        with suppress(FileNotFoundError):
            folder = local_folder(source, arguments)
            if (folder / GENERATION_CONFIG).exists():
                read_json(folder / GENERATION_CONFIG)
            stored_shapes(folder)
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


def describe_key(key: str, config: MediatorConfig) -> str:
    kind, *indices = key.split(".")
    try:
        expert, tensor = config.expert_names[int(indices[0])], config.tensor_names[int(indices[1])]
    except (IndexError, ValueError):
        return key
    return f"{key} (the delta of {expert!r} for {tensor})" if kind == "experts" else key


def is_finite(tensor: torch.Tensor) -> bool:
    # Unlike isfinite(), this makes nothing as large as the tensor.
    is_summable = tensor.is_floating_point() and tensor.numel() and tensor.element_size() > 1
    return not is_summable or bool(torch.stack(tensor.detach().aminmax()).isfinite().all())


def non_finite_weights(backbone: torch.nn.Module, folder: Path) -> Iterator[str]:
    """Yield the keys of the centre's weights that hold NaN or infinity."""
    weights = dict(backbone.named_parameters("backbone"))
    hidden = {k for k, v in weights.items() if v.is_meta or type(v) is not torch.nn.Parameter}
    yield from (key for key in weights.keys() - hidden if not is_finite(weights[key]))
    # Those that are quantised or offloaded are read as they are stored, with any scales.
    for path in weight_files(folder) if hidden else ():
        for key, tensor in load_state_dict(str(path)).items():
            if key.startswith(tuple(hidden)) and not is_finite(tensor):
                yield key


def check_loaded(model: Any, loading_info: dict[str, Any], folder: Path) -> None:
    """transformers only warns about these, and leaves the tensors uninitialised."""
    faults = dict.fromkeys(loading_info["missing_keys"], "is missing")
    faults |= dict.fromkeys(loading_info["unexpected_keys"], "is not part of this model")
    mismatched = list(loading_info["mismatched_keys"])
    # It does not even look at the shapes of those that it leaves on disk.
    if on_disk := {key: value.shape for key, value in model.named_parameters() if value.is_meta}:
        stored = stored_shapes(folder)
        mismatched += [(k, stored[k], s) for k, s in on_disk.items() if stored.get(k, s) != s]
    for key, found, expected in mismatched:
        faults[key] = f"has the shape {list(found)}, not {list(expected)}"
    if not faults:
        faults = dict.fromkeys(non_finite_weights(model.backbone, folder), "holds NaN or infinity")
        for key, module in model.experts.named_modules(prefix="experts"):
            if hasattr(module, "damage") and (damage := module.damage()):
                faults[key] = f"is damaged: {damage}"
        for key, buffer in model.router.named_buffers("router") if model.router else ():
            if buffer.isnan().any():
                faults[key] = "holds NaN"
            elif model.router.kind == "topic" and buffer.isinf().any():
                faults[key] = "holds infinity"
    if faults:
        listed = [f"{describe_key(key, model.config)} {faults[key]}" for key in sorted(faults)[:3]]
        more = f"; and {len(faults) - 3} more" if len(faults) > 3 else ""
        raise RepositoryError(f"The repository is damaged: {'; '.join(listed)}{more}.")
    if encoder := getattr(model.router, "encoder", None):
        # It is unpacked on first use, which would otherwise be someone's first prompt.
        with reading_config("router.encoder"), torch.device("cpu"):
            encoder(["a"], model.config.fast_kernels)


def check_complete(path: Path) -> None:
    """The config has defaults for format 1, which in a later format would hide a loss."""
    saved = read_json(path) if path.exists() else {}
    for field in ("prompt_forms", "expert_sampling", "shared_sampling"):
        if saved.get("format_version", 1) > 1 and saved.get(field) is None:
            raise RepositoryError(f"config.json lacks {field}.")


class LoadedFromRepository(PreTrainedModel):
    def __init__(self, config: MediatorConfig) -> None:
        config.check_layout()
        super().__init__(config)

    def post_init(self) -> None:
        super().post_init()
        if not hasattr(self, "_install_routing"):
            return
        if load := LOADING.get():
            check_quantizer(getattr(self.config, "quantization_config", None))
            load.set_aside(self)
        else:
            self._install_routing()

    def _load_tokenizer(self) -> Any:
        folder = self.source_folder or local_folder(self.config.name_or_path, {})
        return load_tokenizer(folder, self.config, {})

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        """As usual, except that a missing or damaged tensor is an error."""
        if pretrained_model_name_or_path is None:
            raise OptionError("Give a folder or a Hub id, or use the model's load_state_dict().")
        if not hasattr(cls, "_install_routing"):
            return super().from_pretrained(pretrained_model_name_or_path, *args, **kwargs)
        check_arguments(kwargs)
        if isinstance(kwargs.get("device_map"), dict):
            # Loading changes it.
            kwargs["device_map"] = dict(kwargs["device_map"])
        check_quantizer(kwargs.get("quantization_config"))
        # transformers would hand top_k and temperature to sampling as well.
        settings = {name: kwargs.pop(name) for name in SETTINGS if name in kwargs}
        source, wants_info = pretrained_model_name_or_path, kwargs.get("output_loading_info")
        kwargs |= {"output_loading_info": True, "ignore_mismatched_sizes": True}
        with naming_damage(source, kwargs), loading(settings.get("deltas_on_host")) as load:
            model, info = super().from_pretrained(source, *args, **kwargs)
            if not load.files:
                raise unsupported_loading(model.config.transformers_version)
            load.restore(model, info)
        model._install_routing()
        model.source_folder = folder = local_folder(source, kwargs)
        if kwargs.get("generation_config") is None:
            read_json(folder / GENERATION_CONFIG)
        check_complete(folder / "config.json")
        check_loaded(model, info, folder)
        model.download_failure = fetch_side_files(source, kwargs, folder)
        if model._reads_text:
            model.set_tokenizer(load_tokenizer(folder, model.config, kwargs))
        model.config.update(settings)
        model.config.check_settings()
        return (model, info) if wants_info else model

    @staticmethod
    def _load_pretrained_model(
        model: Any,
        state_dict: Any,
        checkpoint_files: Any,
        load_config: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """By now a quantiser has replaced its layers, and accelerate has not yet hooked them."""
        if (load := LOADING.get()) and not load.files:
            check_shard_ids(map(Path, checkpoint_files), model.config.shard_ids)
            load.planned(checkpoint_files, load_config)
            model._install_routing()
        given = model, state_dict, checkpoint_files, load_config
        return PreTrainedModel._load_pretrained_model(*given, *args, **kwargs)
