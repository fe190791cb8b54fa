"""Every router turns prompts into a route through the interface that is defined here.

A router of the kind K is defined in the file K_router.py. That file is imported only when a config
asks for it, so that a repository need hold the code of no other router.
"""

import importlib
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .configuration_mediator import MediatorConfig
from .conversations import ConversationReader, Prompt
from .deltas import KeepDtype
from .routes import Route

BATCH_TOKENS = 1024
# This is set while a router runs the backbone, which other threads may be running to its end.
EXIT_EARLY = ContextVar("mediator_exit_early", default=False)


class Router(KeepDtype):
    """A router chooses the experts for each prompt.

    Its tensors are buffers, and its `settings` are the config's `router` entry. Those name the
    experts, so that adding or removing one expert changes nothing that is stored about another.
    """

    kind: ClassVar[str]
    kinds: ClassVar[dict[str, type["Router"]]] = {}
    # This is true of a router that needs the model's tokenizer.
    reads_text: ClassVar[bool] = False
    # These buffers may hold infinity without being damaged.
    unbounded: ClassVar[tuple[str, ...]] = ()
    # These are the runs of tokens around a user's words, if the router stores any.
    frames: Sequence[Any] = ()

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            Router.kinds[cls.kind] = cls

    def __init__(self, settings: dict[str, Any], hidden_size: int) -> None:
        super().__init__()
        self.settings = settings
        # How many of the centre's layers the router runs.
        self.layers: int = settings["layers"]

    @property
    def experts(self) -> list[str]:
        """The names of the experts, and of any new topics, that it has been fitted for."""
        return self.settings["experts"]

    def route(
        self,
        prompts: Sequence[Prompt],
        backbone: PreTrainedModel,
        config: MediatorConfig,
        reader: ConversationReader | None,
        device: torch.device,
    ) -> Route:
        """Return a route on the CPU with a row for each prompt, which no other prompt affects.

        It names each row's topic, and leaves it to the caller to put in the topics' mixes.
        The caller must have the `backbone` run as the plain centre, with its inputs on `device`.
        The `reader` may be None unless the router `reads_text`.
        """
        raise NotImplementedError

    def set_tokenizer(self, tokenizer: Any) -> None:
        """Take what the router needs from the model's tokenizer."""

    def prepare(self, config: MediatorConfig) -> None:
        """Do after loading whatever would otherwise delay the first prompt, or fail at it."""

    def damage(self) -> dict[str, str]:
        """Return what is wrong with each buffer that holds impossible numbers, by its key."""
        faults = {}
        for name, buffer in self.named_buffers():
            if buffer.isnan().any():
                faults[f"router.{name}"] = "holds NaN"
            elif name not in self.unbounded and buffer.isinf().any():
                faults[f"router.{name}"] = "holds infinity"
        return faults

    def allocate(self, dtype: torch.dtype = torch.float32, **shapes: tuple[int, ...]) -> None:
        """Register a buffer of each name and shape, for loading to fill."""
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape, dtype=dtype))

    def attach(self, backbone: PreTrainedModel) -> None:
        """Let `states` stop the backbone after the last layer that the router reads."""
        if self.layers:
            _, layers = decoder_layers(backbone)
            layers[self.layers - 1].register_forward_hook(_exit_if_asked)

    def states(self, backbone: PreTrainedModel, input_ids: Tensor) -> Tensor:
        """Return the attached backbone's states after `layers` layers, as [rows, tokens, hidden].

        Padding on the right is harmless, since attention is causal.
        """
        states, (rows, tokens) = _run_until_exit(backbone, input_ids), input_ids.shape
        if states.ndim == 3:
            # A model may put learned tokens before the prompt, or carry streams side by side.
            states, hidden = states[:, -tokens:], backbone.config.get_text_config().hidden_size
            if states.shape[-1] == hidden:
                return states
            return states.unflatten(-1, (-1, hidden)).mean(2)
        # Others have an axis for their streams, which is the first or the third.
        if states.shape[:2] == states.shape[1:3]:
            return self.states(backbone, input_ids.repeat(2, 1))[:rows]
        return states.mean(2 if states.shape[:2] == (rows, tokens) else 0)


def build_router(config: MediatorConfig, backbone: PreTrainedModel | None = None) -> Router | None:
    """Return the router that the config describes, if any, with its buffers still to be loaded."""
    if (settings := config.router) is None:
        return None
    kind = settings["kind"]
    if kind not in Router.kinds:
        with suppress(ModuleNotFoundError):
            importlib.import_module(f".{kind}_router", __package__)
    if kind not in Router.kinds:
        raise ValueError(f"there is no router of the kind {kind!r}")
    router = Router.kinds[kind](settings, config.hidden_size)
    names = router.experts
    if len(set(names) & set(config.topic_names)) != len(names):
        raise ValueError(f"its experts {names} are not different experts of the model")
    if backbone is not None:
        router.attach(backbone)
    return router


def fallback_name(config: MediatorConfig) -> str:
    """Return who leads a prompt that is for no expert: the fallback, or its sole stand-in."""
    stand_ins = list(config.fallback_blend or ())
    return stand_ins[0] if len(stand_ins) == 1 else config.fallback


def batches_by_length(
    rows: Sequence[Sequence[int]], most_padding: float = math.inf
) -> list[list[int]]:
    """Return the rows' indices, in groups that need at most `most_padding` tokens of padding."""
    batches: list[list[int]] = []
    tokens = 0
    for index in sorted(range(len(rows)), key=lambda index: len(rows[index])):
        batch, length = batches[-1] if batches else [], len(rows[index])
        padding = len(batch) * length - tokens
        if not batch or padding > most_padding or (len(batch) + 1) * length > BATCH_TOKENS:
            batches.append([])
            tokens = 0
        batches[-1].append(index)
        tokens += length
    return batches


def padded(rows: Sequence[list[int]]) -> tuple[Tensor, Tensor]:
    """Return the ids padded on the right, and the mask of the real ones, both [rows, tokens]."""
    width = max(map(len, rows))
    ids = torch.tensor([row + row[-1:] * (width - len(row)) for row in rows], device="cpu")
    lengths = ids.new_tensor([len(row) for row in rows])
    return ids, torch.arange(width, device="cpu") < lengths[:, None]


def in_batches(
    pool: Callable[[Tensor, Tensor], Tensor], rows: list[list[int]], most_padding: float = math.inf
) -> Tensor:
    """Call `pool(ids, mask)` on padded batches, and return its results in the rows' order."""
    results: dict[int, Tensor] = {}
    for batch in batches_by_length(rows, most_padding):
        results |= zip(batch, pool(*padded([rows[index] for index in batch])), strict=True)
    return torch.stack([results[index] for index in range(len(rows))])


def decoder_layers(model: PreTrainedModel) -> tuple[str, nn.ModuleList]:
    """Return the name and the contents of a model's list of decoder layers."""
    count = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    lists = {n: module for n, module in model.named_modules() if isinstance(module, nn.ModuleList)}
    if not lists:
        raise LookupError(f"{type(model).__name__} has no list of decoder layers")

    # A tower's list is nested further, and some models keep a list for each part of a layer.
    def rank(name: str) -> tuple[bool, int, int]:
        size = sum(weight.numel() for weight in lists[name].parameters())
        return len(lists[name]) == count, -name.count("."), size

    name = max(lists, key=rank)
    return name, lists[name]


class _Reached(Exception):
    """This carries a layer's hidden states out of the forward pass."""


def _exit_if_asked(layer: nn.Module, args: Any, output: Any) -> None:
    if EXIT_EARLY.get():
        raise _Reached(output if isinstance(output, Tensor) else output[0])


def _run_until_exit(model: PreTrainedModel, input_ids: Tensor) -> Tensor:
    token = EXIT_EARLY.set(True)
    try:
        model(input_ids=input_ids, use_cache=False)
    except _Reached as reached:
        return reached.args[0]
    finally:
        EXIT_EARLY.reset(token)
    raise LookupError(f"{type(model).__name__} never ran the router's layer")
