"""The router's sentence encoder is a stock one, stored in a few bits with its own tokenizer."""

import contextlib
import functools
import math
import zlib
from collections.abc import Sequence
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import CONFIG_MAPPING, AutoModel, initialization

from .deltas import KeepDtype, unpack_planes
from .errors import RepositoryError
from .products import installed_kernels
from .routers import in_batches

MAX_TOKENS = 128
MAX_TOKENIZER_BYTES = 200_000_000
# Starting another batch of the encoder costs about as much as this many tokens.
MOST_PADDING = 16
# Only those rows of this table are stored that a text of MAX_TOKENS tokens can reach.
POSITION_TABLE = "position_embeddings.weight"


class PackedTensor(KeepDtype):
    """A matrix is stored as levels times each row's step, with a few `outliers` kept in 16 bits.

    `places` are the outliers' flat indices. With 16 `bits`, `codes` is the tensor, of any shape.
    With 3, a row holds the upper two bits of all its codes, and then their lowest bits. If it
    `may_unpack`, a kernel leaves a product with many tokens to torch, which rounds differently.
    """

    codes: Tensor
    steps: Tensor
    places: Tensor
    outliers: Tensor

    def __init__(
        self, shape: Sequence[int], bits: int, outliers: int, may_unpack: bool = True
    ) -> None:
        super().__init__()
        self.shape, self.bits, self.may_unpack = tuple(shape), bits, may_unpack
        if bits == 16:
            self.register_buffer("codes", torch.zeros(self.shape, dtype=torch.float16))
            return
        rows, width = self.shape
        length = sum(math.ceil(width * part / 8) for part in ((2, 1) if bits == 3 else (bits,)))
        for name, size, dtype in (
            ("codes", (rows, length), torch.uint8),
            ("steps", (rows,), torch.bfloat16),
            ("places", (outliers,), torch.int32),
            ("outliers", (outliers,), torch.float16),
        ):
            self.register_buffer(name, torch.zeros(size, dtype=dtype))

    def unpacked_codes(self, index: Any) -> Tensor:
        """Return the codes of the rows at `index`, with one in each byte."""
        codes, width = self.codes[index], self.shape[1]
        if self.bits != 3:
            return unpack_planes(codes, self.bits, width)
        upper, lowest = codes.tensor_split([math.ceil(width / 4)], dim=-1)
        return 2 * unpack_planes(upper, 2, width) + unpack_planes(lowest, 1, width)

    def rows(self, index: Any) -> Tensor:
        """Return the rows at `index` in float32 on the CPU, without their outliers."""
        rows = self.unpacked_codes(index).float().sub_((2**self.bits - 1) / 2)
        return rows.mul_(self.steps[index][..., None]).cpu()

    def dense(self) -> Tensor:
        """Return the whole tensor in float32 on the CPU."""
        if self.bits == 16:
            return self.codes.float().cpu()
        return self.rows(...).put_(self.places.long().cpu(), self.outliers.float().cpu())


class SentenceEncoder(KeepDtype):
    """It runs on the CPU in float32, so that no route depends on the model's device or dtype.

    `settings` holds the stock `config`, the arguments of a `PackedTensor` for the `vocabulary` and
    for each of the other `tensors`, how many `common` tokens have exact embeddings, and the size of
    the compressed `tokenizer`. Its `pooling` is "first" or "mean", which is also the default. It
    may also hold the settings of a `companion`, which is a second encoder of the same texts.
    """

    tokenizer_json: Tensor
    vocabulary_mean: Tensor
    common_ids: Tensor
    common_rows: Tensor

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__()
        self.settings = settings
        # This holds the stock model with and without kernels, where torch will not save it.
        self.stock_models: dict[bool, nn.Module] = {}
        # An encoder of format 2 keeps the very states that it had.
        may_unpack = "pooling" in settings
        self.tensors: Any = nn.ModuleList(
            PackedTensor(shape, bits, outliers, may_unpack)
            for shape, bits, outliers in settings["tensors"].values()
        )
        self.vocabulary = PackedTensor(*settings["vocabulary"])
        self.companion = SentenceEncoder(settings["companion"]) if "companion" in settings else None
        width, common = self.vocabulary.shape[1], settings["common"]
        for name, shape, dtype in (
            ("tokenizer_json", (settings["tokenizer"],), torch.uint8),
            ("vocabulary_mean", (width,), torch.float32),
            ("common_ids", (common,), torch.int64),
            ("common_rows", (common, width), torch.float16),
        ):
            self.register_buffer(name, torch.zeros(shape, dtype=dtype))

    def __getstate__(self) -> dict[str, Any]:
        # A kernel's layer points at this module's buffers, so a copy must unpack for itself.
        return super().__getstate__() | {"stock_models": {}}

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        vars(self).pop("tokenizer", None)
        self.stock_models.clear()
        super()._load_from_state_dict(*args, **kwargs)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        packed = self.tokenizer_json.cpu().numpy().tobytes()
        try:
            text = zlib.decompressobj().decompress(packed, MAX_TOKENIZER_BYTES).decode()
            tokenizer = Tokenizer.from_str(text)
        except Exception as error:  # tokenizers raises nothing narrower
            raise RepositoryError(f"The router's tokenizer is damaged: {error}") from error
        tokenizer.no_padding()
        tokenizer.enable_truncation(MAX_TOKENS)
        return tokenizer

    def prepare(self, fast_kernels: bool) -> None:
        """Unpack the encoder and try it, which would otherwise happen at someone's first prompt."""
        try:
            with torch.device("cpu"):
                self(["a"], fast_kernels)
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            raise RepositoryError(
                f"config.json: router.encoder does not fit this model: {error!r}"
            ) from error

    def _stock_model(self, kernels: Any) -> nn.Module:
        """Unpack the stock model. Installed `kernels` multiply by the packed weights directly."""
        config = CONFIG_MAPPING[self.settings["config"]["model_type"]](**self.settings["config"])
        tensors = dict(zip(self.settings["tensors"], self.tensors, strict=True))
        # Token embeddings are looked up in packed form, so the stock table can be tiny. It must
        # reach the padding's id, which matters only where positions are counted from it.
        if not any(name.endswith(POSITION_TABLE) for name in tensors):
            config.pad_token_id = 0
        config.vocab_size = (config.pad_token_id or 0) + 1
        # Drawing random weights would take longer than unpacking the real ones.
        without_weights = getattr(initialization, "no_init_weights", contextlib.nullcontext)
        # Building it must not use up the caller's seeded random numbers.
        with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.inference_mode(False):
            with without_weights():
                # On short texts, plain attention is quicker than the fused kind.
                model = AutoModel.from_config(
                    config, dtype=torch.float32, attn_implementation="eager"
                )
            model.eval().requires_grad_(False)
            for name, weight in model.named_parameters():
                if name not in tensors:
                    weight.zero_()
            # A kernel's layer takes its bias from the stock one, so the packed matrices come last.
            for name, packed in sorted(tensors.items(), key=lambda item: item[1].bits < 16):
                weight, owner = model.get_parameter(name), name.removesuffix(".weight")
                if name.endswith(POSITION_TABLE):
                    weight = weight.zero_()[: max(packed.shape[0], MAX_TOKENS)]
                is_offered = kernels and owner != name
                layer = is_offered and kernels.packed_linear(model.get_submodule(owner), packed)
                if layer:
                    model.set_submodule(owner, layer)
                else:
                    weight.copy_(packed.dense())
        return model

    def token_embeddings(self, ids: Tensor) -> Tensor:
        """Return the embeddings [rows, tokens, width] of the ids [rows, tokens]."""
        rows = self.vocabulary.rows(ids.to(self.common_ids.device)) + self.vocabulary_mean.cpu()
        common = self.common_ids.cpu()
        place = torch.searchsorted(common, ids).clamp(max=len(common) - 1)
        exact = self.common_rows[place.to(self.common_rows.device)].float().cpu()
        return torch.where((common[place] == ids)[..., None], exact, rows)

    def forward(self, texts: Sequence[str], fast_kernels: bool = True) -> Tensor:
        """Return the states of the last layer and of the middle one, as [texts, 2, width].

        Each is the mean over the tokens, except that the last layer's follows the `pooling`. A
        companion's last state takes the place of the middle one.
        """
        kernels = installed_kernels() if fast_kernels else None
        if (model := self.stock_models.get(bool(kernels))) is None:
            model = self.stock_models[bool(kernels)] = self._stock_model(kernels)

        def pooled(ids: Tensor, mask: Tensor) -> Tensor:
            states = model(
                inputs_embeds=self.token_embeddings(ids),
                attention_mask=mask.long(),
                output_hidden_states=True,
            ).hidden_states
            layers = torch.stack([states[-1], states[len(states) // 2]], dim=1)
            result = (layers * mask[:, None, :, None]).sum(2) / mask.sum(1)[:, None, None]
            if self.settings.get("pooling") == "first":
                result[:, 0] = states[-1][:, 0]
            return result

        # The tokenizer refuses a lone surrogate, which JSON can carry.
        valid = (text.encode(errors="replace").decode() for text in texts)
        rows = [self.tokenizer.encode(text).ids or [0] for text in valid]
        states = in_batches(pooled, rows, MOST_PADDING)
        if self.companion is None:
            return states
        return beside(states, self.companion(texts, fast_kernels))


def beside(states: Tensor, companions: Tensor) -> Tensor:
    """Return the last of an encoder's `states` and of its companion's, padded to the same width."""
    second = pad(companions[:, 0], (0, states.shape[2] - companions.shape[2]))
    return torch.stack([states[:, 0], second], dim=1)
