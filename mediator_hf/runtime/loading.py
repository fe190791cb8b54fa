"""Load a merged model, and name whatever in its repository is missing or damaged.

transformers loads the centre, with any quantiser and device map. The experts and the router are
set aside meanwhile, and are then filled from their own files.
"""

import copy
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from json import JSONDecodeError
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from huggingface_hub import is_offline_mode, snapshot_download
from torch import Tensor, nn
from transformers import AutoTokenizer, PreTrainedModel
from transformers.modeling_utils import load_state_dict
from transformers.utils.hub import cached_file, cached_files

from .configuration_mediator import OLDEST_TRANSFORMERS, SETTINGS, MediatorConfig
from .errors import OptionError, RepositoryError, VersionError
from .expert_files import ExpertFiles
from .experts import Experts
from .files import (
    CONFIG,
    EXPERT_SHARD,
    GENERATION_CONFIG,
    INDEX,
    SIDE_FILES,
    check_shard_ids,
    expert_and_router_files,
    read_json,
)
from .paging import ALL, PagedExperts, memory_for, parse_memory
from .router_files import ROUTER_SHARD
from .wrappers import check_quantizer

# The model's modules that have weight files of their own.
SET_ASIDE = ("experts", "router")
# While a device map is planned, each layer has an empty buffer of this name for its deltas' bytes.
STAND_IN = "delta_bytes"
PARALLEL_ARGUMENTS = ("tp_plan", "tp_size", "device_mesh", "distributed_config")


@contextmanager
def centre_alone(model: nn.Module) -> Iterator[None]:
    """Hide the experts and the router from code that walks the model. They stay its attributes."""
    names = [name for name in SET_ASIDE if name in model._modules]
    vars(model).update({name: model._modules[name] for name in names})
    for name in names:
        del model._modules[name]
    try:
        yield
    finally:
        for name in names:
            model._modules[name] = vars(model)[name]
            del vars(model)[name]


@contextmanager
def reading_config(field: str) -> Iterator[None]:
    """Blame a field of config.json for any failure of the code that builds modules from it."""
    try:
        yield
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise RepositoryError(f"config.json: {field} does not fit this model: {error!r}") from error


def is_finite(tensor: Tensor) -> bool:
    # Unlike isfinite(), this makes nothing as large as the tensor.
    has_extremes = tensor.is_floating_point() and tensor.numel() and tensor.element_size() > 1
    return not has_extremes or bool(torch.stack(tensor.detach().aminmax()).isfinite().all())


def centre_faults(backbone: nn.Module, files: Sequence[Path]) -> dict[str, str]:
    """Return what is wrong with the centre's weights, by key, that transformers does not notice."""
    weights = dict(backbone.named_parameters("backbone"))
    hidden = {k for k, v in weights.items() if v.is_meta or type(v) is not nn.Parameter}
    faults = {
        k: "holds NaN or infinity" for k in weights.keys() - hidden if not is_finite(weights[k])
    }
    # Quantised and offloaded weights are read as they are stored, with any scales.
    for path in files if hidden else ():
        for key, tensor in load_state_dict(str(path)).items():
            if key in hidden and weights[key].is_meta and tensor.shape != weights[key].shape:
                faults[key] = wrong_shape(tensor.shape, weights[key].shape)
            elif key.startswith(tuple(hidden)) and not is_finite(tensor):
                faults[key] = "holds NaN or infinity"
    return faults


def wrong_shape(found: torch.Size, expected: torch.Size) -> str:
    return f"has the shape {list(found)}, not {list(expected)}"


def refuse_faults(faults: dict[str, str], config: MediatorConfig) -> None:
    """Raise an error that names the first few of the `faults`, which are given by tensor key."""
    listed = []
    for key in sorted(faults)[:3]:
        subject = key
        with suppress(LookupError, ValueError):
            _, expert_id, index, *_ = key.split(".")
            name = {expert.id: expert.name for expert in config.experts}[expert_id]
            subject += f" (the delta of {name!r} for {config.tensor_names[int(index)]})"
        listed.append(f"{subject} {faults[key]}")
    if len(faults) > 3:
        listed.append(f"and {len(faults) - 3} more")
    if listed:
        raise RepositoryError(f"The repository is damaged: {'; '.join(listed)}.")


class Load(ExitStack):
    """The state of one call of from_pretrained(), which transformers' hooks find in LOADING.

    `arguments` are those that transformers takes, and `settings` those that the config does.
    """

    def __init__(
        self, arguments: dict[str, Any], settings: dict[str, Any], expert_memory: Any
    ) -> None:
        super().__init__()
        self.arguments, self.settings = arguments, settings
        self.expert_memory = parse_memory(expert_memory)
        self.device_map: dict[str, Any] = {}
        self.delta_bytes = Counter[nn.Module]()

    def __enter__(self) -> Self:
        self.callback(LOADING.reset, LOADING.set(self))
        return self

    def set_aside(self, model: Any) -> None:
        """Leave the centre alone in the model, with room for its deltas in any device map."""
        self.enter_context(centre_alone(model))
        experts = model.experts
        experts.on_host = self.settings.get("deltas_on_host", experts.on_host)
        for index, nbytes in () if experts.on_host else experts.bytes_by_tensor().items():
            # A device map keeps some kinds of module whole.
            block = model.backbone
            for part in model.config.tensor_names[index].split(".")[:-1]:
                if type(block).__name__ not in (model.backbone._no_split_modules or ()):
                    block = getattr(block, part)
            self.delta_bytes[block] += nbytes
        for block, nbytes in self.delta_bytes.items():
            block.register_buffer(STAND_IN, torch.empty(nbytes, dtype=torch.uint8, device="meta"))

    def keep_device_map(self, device_map: dict[str, Any]) -> None:
        """Remember the final map, and leave in it only what transformers is to dispatch."""
        self.device_map = dict(device_map)
        for block in self.delta_bytes:
            delattr(block, STAND_IN)
        for name in self.device_map:
            if name.partition(".")[0] in SET_ASIDE or name.endswith(STAND_IN):
                del device_map[name]

    def device_of(self, key: str, model: Any) -> Any:
        """Return the device of a delta's layer, or the host for a tensor of the router."""
        if not key.startswith("experts.") or model.experts.on_host:
            return "cpu"
        return self.layer_device(model.config.tensor_names[int(key.split(".")[2])])

    def layer_device(self, tensor_name: str) -> Any:
        name = f"backbone.{tensor_name}"
        while name and name not in self.device_map:
            name = name.rpartition(".")[0]
        device = self.device_map.get("experts", self.device_map.get(name))
        return "cpu" if device in (None, "disk") else device

    def hub_location(self, model: Any) -> dict[str, Any] | None:
        """Return the arguments that download more of the same commit, or None if none can be."""
        is_offline = self.arguments.get("local_files_only") or is_offline_mode()
        if is_offline or Path(model.name_or_path).is_dir():
            return None
        # The cache names each snapshot's folder after its commit.
        depth = len(Path(self.arguments.get("subfolder") or "").parts)
        location = {key: self.arguments.get(key) for key in ("cache_dir", "token")}
        return location | {"revision": model.source_folder.parts[-1 - depth]}

    def fetch(self, model: Any, names: list[str]) -> None:
        """Download some files beside the centre's, if the model comes from the Hub."""
        forced = bool(self.arguments.get("force_download"))
        wanted = [name for name in names if forced or not (model.source_folder / name).exists()]
        if wanted and (location := self.hub_location(model)):
            subfolder = self.arguments.get("subfolder") or ""
            cached_files(
                model.name_or_path, wanted, subfolder=subfolder, force_download=forced, **location
            )

    def later_download(self, model: Any) -> Callable[[str], object] | None:
        """Return what downloads one more file of the same commit, once the model is in use."""
        if (location := self.hub_location(model)) is None:
            return None
        options = location | {"subfolder": self.arguments.get("subfolder") or ""}
        download = functools.partial(cached_file, model.name_or_path, **options)
        if self.arguments.get("force_download"):
            # Once for each file is enough.
            return functools.cache(functools.partial(download, force_download=True))
        return download

    def open_experts(self, model: Any) -> None:
        """Tell experts that are loaded on demand where their files and their layers are."""
        settings = copy.copy(model.config)
        settings.update(self.settings)
        settings.check_settings()
        files = ExpertFiles(model.source_folder, self.later_download(model))
        devices = [*map(self.layer_device, model.config.tensor_names)]
        model.experts.open(files, devices, settings)

    def fetch_side_files(self, model: Any) -> str | None:
        """Download the tokenizer, card and licence, so that saving needs neither Hub nor token.

        Return the cause of a failure, which matters only if the model is saved.
        """
        if (location := self.hub_location(model)) is None:
            return None
        subfolder = Path(self.arguments.get("subfolder") or "")
        try:
            patterns = [(subfolder / pattern).as_posix() for pattern in SIDE_FILES]
            snapshot_download(model.name_or_path, allow_patterns=patterns, **location)
        except Exception as error:  # The client's errors share no base class.
            # A mirror may serve files that it cannot list, and the model reads prompts with these.
            for name in ("tokenizer_config.json", "tokenizer.json", "chat_template.jinja"):
                with suppress(OSError):
                    self.fetch(model, [name])
            return str(error)
        return None

    def fill(self, model: Any) -> dict[str, str]:
        """Give the experts and the router their tensors. Return what does not fit, by key."""
        empty = {
            f"{prefix}.{field}": (module, field)
            for prefix, module in model.named_modules()
            if prefix.partition(".")[0] in SET_ASIDE
            for field in module._buffers
        }
        faults, copies = {}, bool(self.arguments.get("disable_mmap"))
        for key, tensor in model._stored_tensors():
            if key not in empty:
                faults[key] = "is not part of this model"
                continue
            module, field = empty.pop(key)
            blank = module._buffers[field]
            if tensor.shape != blank.shape:
                faults[key] = wrong_shape(tensor.shape, blank.shape)
            module._buffers[field] = tensor.to(self.device_of(key, model), blank.dtype, copy=copies)
        return faults | dict.fromkeys(empty, "is missing")


LOADING: ContextVar[Load | None] = ContextVar("mediator_load", default=None)


class LoadedFromRepository(PreTrainedModel):
    """The part of the merged model that loads it.

    A subclass builds `backbone`, `experts` and `router`, and then calls post_init(). It also has
    `_install_routing()`, `_reads_text` and `set_tokenizer()`.
    """

    # Where the model was loaded from. Saving finds the tokenizer, card and licence there.
    source_folder: Path | None = None
    # The files there that hold the centre.
    centre_files: Sequence[Path] = ()
    # Why the side files could not all be downloaded, if they could not.
    download_failure: str | None = None
    # By an expert's id in memory, its id in `source_folder`, once a save there has changed that.
    stored_ids: dict[str, str] | None = None

    def __init__(self, config: MediatorConfig) -> None:
        config.check_layout()
        super().__init__(config)

    def _build_experts(self) -> Experts:
        """Return the store of the experts, whose deltas are yet to be loaded."""
        load = LOADING.get()
        if load and (memory := memory_for(self.config, load.expert_memory)):
            return PagedExperts(self.config, self.backbone, memory)
        return Experts.blank(self.config, self.backbone)

    @property
    def _is_paged(self) -> bool:
        return isinstance(self.experts, PagedExperts)

    def post_init(self) -> None:
        super().post_init()
        if load := LOADING.get():
            check_quantizer(getattr(self.config, "quantization_config", None))
            load.set_aside(self)
        else:
            self._install_routing()

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        """Load a model as transformers does, but refuse a missing or damaged tensor.

        With `expert_memory`, such as "2GB", each expert is loaded when it is first needed, and the
        least used make room for it.
        """
        source, wants_info = pretrained_model_name_or_path, kwargs.get("output_loading_info")
        cls._check_arguments(source, kwargs)
        if isinstance(kwargs.get("device_map"), dict):
            kwargs["device_map"] = dict(kwargs["device_map"])  # Loading changes it.
        # transformers would hand top_k and temperature to sampling as well.
        settings = {name: kwargs.pop(name) for name in SETTINGS if name in kwargs}
        kwargs |= {"output_loading_info": True, "ignore_mismatched_sizes": True}
        with Load(kwargs, settings, kwargs.pop("expert_memory", None)) as load:
            try:
                model, info = super().from_pretrained(source, *args, **kwargs)
            except JSONDecodeError as error:
                raise RepositoryError(f"{INDEX} or a config is damaged: {error}") from error
        if not model.centre_files:
            raise VersionError(
                f"transformers {transformers.__version__} loads models in a way that this model's "
                "code does not know. The repository is not damaged. Install transformers "
                f"{model.config.transformers_version or OLDEST_TRANSFORMERS}, with which it works, "
                "or upgrade mediator-hf and run `mediator refresh` on the repository."
            )
        if kwargs.get("generation_config") is None:
            read_json(model.source_folder / GENERATION_CONFIG)
        model._fill_and_check(load, info)
        model._install_routing()
        model.config.update(settings)
        model.config.check_settings()
        if model.router is not None:
            model.router.prepare(model.config)
        model.download_failure = load.fetch_side_files(model)
        if model._reads_text:
            model.set_tokenizer(model._load_tokenizer(bool(kwargs.get("trust_remote_code"))))
        model.eval()
        return (model, info) if wants_info else model

    @staticmethod
    def _check_arguments(source: Any, arguments: dict[str, Any]) -> None:
        if source is None:
            raise OptionError("Give a folder or a Hub id, or use the model's load_state_dict().")
        if arguments.get("offload_buffers"):
            raise OptionError(
                "offload_buffers=True would put the deltas out of reach. Leave it out."
            )
        if given := [name for name in PARALLEL_ARGUMENTS if arguments.get(name) is not None]:
            raise OptionError(
                f"A merged model cannot be sharded with {given[0]}= in transformers. Use "
                "device_map= to spread its layers over devices. For tensor parallelism, serve it "
                "on vLLM, with `mediator serve DIR --engine vllm`."
            )
        check_quantizer(arguments.get("quantization_config"))

    @staticmethod
    def _load_pretrained_model(
        model: Any,
        state_dict: Any,
        checkpoint_files: Any,
        load_config: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Run when a quantiser has replaced its layers, and accelerate has not yet hooked them."""
        # Loading an adapter comes here a second time.
        if (load := LOADING.get()) and not model.centre_files:
            model.centre_files = [Path(file).absolute() for file in checkpoint_files]
            model.source_folder = model.centre_files[0].parent.resolve()
            load.keep_device_map(load_config.device_map or {})
            model._open_files(load, load_config)
            model._install_routing()
        given = model, state_dict, checkpoint_files, load_config
        return PreTrainedModel._load_pretrained_model(*given, *args, **kwargs)

    def _files_read_at_once(self) -> dict[str, str | None]:
        """Return the weight files besides the centre's that loading reads, with experts' ids."""
        files = expert_and_router_files(self.config).items()
        return {name: expert_id for name, expert_id in files if not (expert_id and self._is_paged)}

    def _open_files(self, load: Load, load_config: Any) -> None:
        """Download the experts' and the router's files, and check that all belong together."""
        if self._is_paged:
            load.open_experts(self)
        folder, names = self.centre_files[0].parent, self._files_read_at_once()
        if ROUTER_SHARD not in names and (folder / ROUTER_SHARD).exists():
            raise RepositoryError(f"config.json has no router, although {ROUTER_SHARD} is there.")
        load.fetch(self, list(names))
        files = {folder / name: expert_id for name, expert_id in names.items()}
        check_shard_ids(dict.fromkeys(self.centre_files) | files, self.config.shard_ids)

    def _stored_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the experts' and the router's tensors in `source_folder`, by state_dict() key."""
        for name, expert_id in self._files_read_at_once().items():
            prefix = "router."
            if expert_id:
                prefix = f"experts.{expert_id}."
                name = EXPERT_SHARD.format((self.stored_ids or {}).get(expert_id, expert_id))
            for key, tensor in load_state_dict(str(self.centre_files[0].with_name(name))).items():
                yield prefix + key, tensor

    def _fill_and_check(self, load: Load, info: dict[str, Any]) -> None:
        """Refuse faulty tensors, which transformers only warns of and leaves uninitialised."""
        faults = load.fill(self) | dict.fromkeys(info["missing_keys"], "is missing")
        faults |= dict.fromkeys(info["unexpected_keys"], "is not part of this model")
        faults |= {key: wrong_shape(*shapes) for key, *shapes in info["mismatched_keys"]}
        refuse_faults(faults, self.config)
        faults = centre_faults(self.backbone, self.centre_files) | self.experts.damage()
        if self.router is not None:
            faults |= self.router.damage()
        refuse_faults(faults, self.config)

    def _load_tokenizer(self, trust_remote_code: bool = False) -> Any:
        if (folder := self.source_folder) is None:
            # The model was built from a config, and given its weights by hand.
            found: Any = cached_file(self.config.name_or_path, CONFIG, local_files_only=True)
            folder = Path(found).parent
        # Without this file, transformers may make up an empty tokenizer.
        read_json(folder / "tokenizer_config.json")
        try:
            return AutoTokenizer.from_pretrained(
                folder, config=self.config, trust_remote_code=trust_remote_code
            )
        except Exception as error:  # tokenizers raises nothing narrower.
            raise RepositoryError(f"cannot read the tokenizer of {folder}: {error}") from error

    def load_state_dict(self, state_dict: Any, strict: bool = True, assign: bool = False) -> Any:
        """Load tensors as usual. A Trainer resumes from the centre alone, which is enough."""
        if self._is_paged and any(key.startswith("experts.") for key in state_dict):
            raise OptionError(
                "This model reads its experts from their files as it needs them, so it cannot take "
                f"other deltas. Load it with expert_memory={ALL!r}."
            )
        result = super().load_state_dict(state_dict, strict, assign)
        if self.source_folder and all(key.startswith("backbone.") for key in state_dict):
            result.missing_keys[:] = [k for k in result.missing_keys if k.startswith("backbone.")]
        return result
