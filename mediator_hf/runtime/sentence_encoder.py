"""A stock sentence encoder, stored in a few bits a weight with its own tokenizer."""

import functools
import math
import zlib
from collections.abc import Sequence
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor, nn
from transformers import CONFIG_MAPPING, AutoModel

from .cpu_kernel import SHORTEST_ROW, DeltaStruct, KernelLayer, kernel
from .deltas import KeepDtype, levels
from .errors import RepositoryError
from .experts import Derived

MAX_TOKENS = 128
MAX_TOKENIZER_BYTES = 200_000_000
BATCH_TOKENS = 1024
# Starting another batch of the encoder costs about as much as this many tokens.
MOST_PADDING = 16


class PackedTensor(KeepDtype):
    """A matrix as levels times each row's step, with a few `outliers` kept in 16 bits.

    With 16 `bits`, a tensor of any shape as it is.
    """

    codes: Tensor
    steps: Tensor
    places: Tensor
    outliers: Tensor

    def __init__(self, shape: Sequence[int], bits: int, outliers: int) -> None:
        super().__init__()
        self.shape, self.bits = tuple(shape), bits
        if bits == 16:
            self.register_buffer("codes", torch.zeros(self.shape, dtype=torch.float16))
            return
        rows, width = self.shape
        for name, size, dtype in (
            ("codes", (rows, math.ceil(width * bits / 8)), torch.uint8),
            ("steps", (rows,), torch.bfloat16),
            ("places", (outliers,), torch.int32),
            ("outliers", (outliers,), torch.float16),
        ):
            self.register_buffer(name, torch.zeros(size, dtype=dtype))

    def rows(self, wanted: Any) -> Tensor:
        """Without the outliers."""
        rows = levels(self.codes[wanted], self.bits, self.shape[1])
        return rows.mul_(self.steps[wanted][..., None]).cpu()

    def dense(self) -> Tensor:
        if self.bits == 16:
            return self.codes.float().cpu()
        return self.rows(...).put_(self.places.long().cpu(), self.outliers.float().cpu())


class PackedLinear(nn.Module):
    """Multiplies by a packed matrix in the CPU kernel, which needs no unpacked copy."""

    def __init__(self, packed: PackedTensor, bias: Tensor | None) -> None:
        super().__init__()
        rows, width = packed.shape
        places = packed.places.cpu()
        corrections = packed.outliers.float().cpu() - packed.rows(...).take(places.long())
        if (places < 0).any():
            raise IndexError("an outlier's place is negative")
        tensors = {
            "first": packed.codes.cpu(),
            "output_steps": packed.steps.float().cpu(),
            "places": places,
            "corrections": corrections,
        }
        delta = DeltaStruct(packed.bits, 0, len(places), **tensors)
        self.layer = KernelLayer([delta], width, rows, transposed=False)
        self.bias = torch.zeros(rows, dtype=torch.float32) if bias is None else bias
        self.gates = torch.ones(1, 1, dtype=torch.float32)

    @staticmethod
    def replaces(module: nn.Module, packed: PackedTensor) -> bool:
        if type(module) is not nn.Linear or packed.bits not in (1, 2, 4, 8):
            return False
        return module.weight.shape == packed.shape and packed.codes.shape[1] >= SHORTEST_ROW

    def forward(self, x: Tensor) -> Tensor:
        self.layer.follow([0])
        return self.layer.linear(x.float(), None, self.bias, self.gates)


class SentenceEncoder(KeepDtype):
    """Runs on the CPU in float32, so that a route does not depend on the model's device or dtype.

    `settings` holds the stock `config`, each of its `tensors` as the arguments of `PackedTensor`,
    the same for the `vocabulary`, how many `common` tokens have exact embeddings, and the size of
    the compressed `tokenizer`.
    """

    tokenizer_json: Tensor
    vocabulary_mean: Tensor
    common_ids: Tensor
    common_rows: Tensor

    def __init__(self, settings: dict[str, Any]) -> None:
        super().__init__()
        self.settings = settings
        # The stock model, with and without the kernel. torch must not register and save it.
        self.stock_models = Derived()
        self.tensors: Any = nn.ModuleList(
            PackedTensor(*own) for own in settings["tensors"].values()
        )
        self.vocabulary = PackedTensor(*settings["vocabulary"])
        width, common = self.vocabulary.shape[1], settings["common"]
        for name, shape, dtype in (
            ("tokenizer_json", (settings["tokenizer"],), torch.uint8),
            ("vocabulary_mean", (width,), torch.float32),
            ("common_ids", (common,), torch.int64),
            ("common_rows", (common, width), torch.float16),
        ):
            self.register_buffer(name, torch.zeros(shape, dtype=dtype))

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

    def _stock_model(self, with_kernel: bool) -> nn.Module:
        if with_kernel in self.stock_models:
            return self.stock_models[with_kernel]
        config = CONFIG_MAPPING[self.settings["config"]["model_type"]](**self.settings["config"])
        # Token embeddings are looked up in packed form, so the stock table can be tiny.
        config.vocab_size = (config.pad_token_id or 0) + 1
        # Building it must not use up the caller's seeded random numbers.
        with torch.random.fork_rng(devices=[]), torch.device("cpu"), torch.inference_mode(False):
            # On short texts, plain attention is quicker than the fused kind.
            model = AutoModel.from_config(config, dtype=torch.float32, attn_implementation="eager")
            model.eval().requires_grad_(False)
            for name, packed in zip(self.settings["tensors"], self.tensors, strict=True):
                model.get_parameter(name).copy_(packed.dense())
            for name, packed in zip(self.settings["tensors"], self.tensors, strict=True):
                owner, _, parameter = name.rpartition(".")
                module = model.get_submodule(owner)
                if with_kernel and parameter == "weight" and PackedLinear.replaces(module, packed):
                    model.set_submodule(owner, PackedLinear(packed, module.bias))
        self.stock_models[with_kernel] = model
        return model

    def token_embeddings(self, ids: Tensor) -> Tensor:
        rows = self.vocabulary.rows(ids.to(self.common_ids.device)) + self.vocabulary_mean.cpu()
        common = self.common_ids.cpu()
        place = torch.searchsorted(common, ids).clamp(max=len(common) - 1)
        exact = self.common_rows[place.to(self.common_rows.device)].float().cpu()
        return torch.where((common[place] == ids)[..., None], exact, rows)

    def forward(self, texts: Sequence[str], fast_kernels: bool = True) -> Tensor:
        """[texts, 2, width]: the mean states of the last layer and of the middle one."""
        rows = [self.tokenizer.encode(text).ids or [0] for text in texts]
        model = self._stock_model(fast_kernels and kernel() is not None)
        pooled: dict[int, Tensor] = {}
        for batch in batches_by_length(rows, MOST_PADDING):
            ids, mask = padded([rows[index] for index in batch])
            states = model(
                inputs_embeds=self.token_embeddings(ids),
                attention_mask=mask.long(),
                output_hidden_states=True,
            ).hidden_states
            layers = torch.stack([states[-1], states[len(states) // 2]], dim=1)
            means = (layers * mask[:, None, :, None]).sum(2) / mask.sum(1)[:, None, None]
            pooled |= dict(zip(batch, means, strict=True))
        return torch.stack([pooled[index] for index in range(len(rows))])


def batches_by_length(
    rows: Sequence[Sequence[int]], most_padding: float = math.inf
) -> list[list[int]]:
    """The rows' indices, in groups that need little padding."""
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
    """Ids padded on the right, and the mask of the real ones."""
    width = max(map(len, rows))
    ids = torch.tensor([row + row[-1:] * (width - len(row)) for row in rows], device="cpu")
    lengths = ids.new_tensor([len(row) for row in rows])
    return ids, torch.arange(width, device="cpu") < lengths[:, None]
