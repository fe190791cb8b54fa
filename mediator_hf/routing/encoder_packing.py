"""Pack a sentence encoder for the router: its layers by GPTQ, and its vocabulary by rounding."""

import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from mediator_hf.compression.rounding import nearest_levels, pack_planes
from mediator_hf.runtime.routers import batches_by_length, padded
from mediator_hf.runtime.sentence_encoder import MAX_TOKENS, POSITION_TABLE, SentenceEncoder

# A few weights in an encoder are a hundred times the rest, and would leave no levels for those.
OUTLIER_SHARE = 0.002
# This is a share of the median input's second moment. A few huge activations swamp the mean.
DAMPING = 0.1
CLIPPINGS = (1.0, 0.85, 0.7, 0.55)
BLOCK = 64
COMMON_TOKENS = 256
# By bits, this is the distance between levels in standard deviations that suits a Gaussian.
GAUSSIAN_STEPS = {2: 1.0, 3: 0.586, 4: 0.335}
# A vocabulary is rounded this many rows at a time, since a multilingual one is most of its model.
ROWS_AT_ONCE = 1024
# Padding is counted in the moments, so a batch gets no more than this many tokens of it.
MOST_PADDING = 64


class Precision(NamedTuple):
    layer_bits: int
    vocabulary_bits: int


def gptq(weight: Tensor, moments: Tensor, bits: int) -> dict[str, Tensor]:
    """Return the buffers of a PackedTensor for a weight [outputs, inputs].

    It rounds one input channel at a time, and lets the later ones make up for its error, as judged
    by the inputs' second `moments` [inputs, inputs].
    """
    order = moments.diag().argsort(descending=True, stable=True)
    moments = (moments / moments.diag().median().clamp(min=1e-12))[order][:, order].double()
    damped = moments + DAMPING * torch.eye(len(order))
    # The upper Cholesky factor of the inverse comes from that of the matrix in reverse order.
    root = torch.linalg.cholesky(damped.flip(0, 1)).flip(0, 1).float()
    feedback = torch.linalg.solve_triangular(root, torch.eye(len(order)), upper=True).contiguous()

    columns = weight[:, order].T.contiguous()
    typical = columns.abs().median(0).values.clamp(min=1e-12)
    salience = columns.abs() / typical * moments.diag().float()[:, None] ** 0.25
    exact = torch.zeros_like(columns, dtype=torch.bool)
    exact.view(-1)[salience.flatten().topk(outlier_count(weight)).indices] = True
    rest = columns * ~exact
    widest = rest.abs().amax(0).clamp(min=1e-12) / ((2**bits - 1) / 2)
    choices = torch.stack([widest * clipping for clipping in CLIPPINGS]).bfloat16().float()
    errors = [(nearest_levels(rest / step, bits) * step - rest).square().sum(0) for step in choices]
    steps = choices.gather(0, torch.stack(errors).argmin(0)[None])[0]

    columns /= steps
    for start in range(0, len(columns), BLOCK):
        stop = min(start + BLOCK, len(columns))
        missed = torch.empty_like(columns[start:stop])
        for index in range(start, stop):
            column = columns[index]
            kept = torch.where(exact[index], column, nearest_levels(column, bits))
            missed[index - start] = (column - kept) / feedback[index, index]
            columns[index] = kept
            later = slice(index + 1, stop)
            columns[later].addr_(feedback[index, later], missed[index - start], alpha=-1)
        columns[stop:] -= feedback[start:stop, stop:].T @ missed
    rounded, exact = columns[order.argsort()].T, exact[order.argsort()].T
    return _codes(nearest_levels(rounded, bits), steps, bits) | {
        "places": exact.flatten().nonzero()[:, 0],
        "outliers": (rounded * steps[:, None])[exact],
    }


def outlier_count(weight: Tensor) -> int:
    return int(OUTLIER_SHARE * weight.numel())


def _codes(levels: Tensor, steps: Tensor, bits: int) -> dict[str, Tensor]:
    codes = (levels + (2**bits - 1) / 2).to(torch.uint8)
    if bits == 3:
        codes = torch.cat([pack_planes(codes >> 1, 2), pack_planes(codes & 1, 1)], dim=1)
    else:
        codes = pack_planes(codes, bits)
    return {"codes": codes, "steps": steps, "places": torch.zeros(0), "outliers": torch.zeros(0)}


def rounded_rows(rows: Tensor, bits: int) -> dict[str, Tensor]:
    """Return the buffers of a PackedTensor in which each row keeps its length."""
    deviations = rows.square().mean(1, keepdim=True).sqrt().clamp(min=1e-12)
    levels = nearest_levels(rows / deviations / GAUSSIAN_STEPS[bits], bits)
    return _codes(levels, rows.norm(dim=1) / levels.norm(dim=1), bits)


def rounded_vocabulary(table: Tensor, mean: Tensor, bits: int) -> dict[str, Tensor]:
    """Return the buffers of a PackedTensor for the `table` [tokens, width] minus its `mean` row."""
    parts = [rounded_rows(rows - mean, bits) for rows in table.split(ROWS_AT_ONCE)]
    return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


def _linear_layers(model: PreTrainedModel) -> dict[str, nn.Module]:
    """Return the linear layers by the names of their weights."""
    modules = model.named_modules()
    return {f"{name}.weight": layer for name, layer in modules if isinstance(layer, nn.Linear)}


def input_moments(model: PreTrainedModel, rows: Sequence[list[int]]) -> dict[str, Tensor]:
    """Return the second moments of each linear layer's inputs, by the name of its weight."""
    moments: dict[str, Any] = {}
    # Queries, keys and values have the same inputs.
    latest: list[Tensor] = []

    def watch(name: str, module: nn.Module) -> Any:
        def add(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            if not latest or latest[0] is not inputs[0]:
                tokens = inputs[0].flatten(0, -2)
                latest[:] = inputs[0], tokens.T @ tokens
            moments[name] = moments.get(name, 0) + latest[1]

        return module.register_forward_pre_hook(add)

    hooks = [watch(name, module) for name, module in _linear_layers(model).items()]
    for batch in batches_by_length(rows, MOST_PADDING):
        ids, mask = padded([rows[index] for index in batch])
        model(input_ids=ids, attention_mask=mask.long())
    for hook in hooks:
        hook.remove()
    return moments


def encoder_settings(
    model: PreTrainedModel, precision: Precision, tokenizer: int, pooling: str
) -> dict[str, Any]:
    """Return the settings of the packed encoder. The `model` may be on the meta device."""
    table = model.get_input_embeddings().weight
    linear, tensors = _linear_layers(model), {}
    for name, weight in sorted(model.named_parameters()):
        if name.startswith("pooler.") or weight is table:
            # The router never runs the pooler, and the table is stored as the vocabulary.
            continue
        if name in linear:
            tensors[name] = [[*weight.shape], precision.layer_bits, outlier_count(weight)]
        elif name.endswith(POSITION_TABLE):
            # Some families count positions from just after the padding's index.
            offset = max(2, (getattr(model.config, "pad_token_id", None) or 0) + 1)
            tensors[name] = [[*weight[: MAX_TOKENS + offset].shape], 16, 0]
        else:
            tensors[name] = [[*weight.shape], 16, 0]
    config = model.config.to_diff_dict()
    return {
        "config": {key: config[key] for key in config.keys() - {"transformers_version", "dtype"}},
        "tensors": tensors,
        "vocabulary": [[*table.shape], precision.vocabulary_bits, 0],
        "common": min(COMMON_TOKENS, len(table)),
        "tokenizer": tokenizer,
        "pooling": pooling,
    }


def compressed_tokenizer(tokenizer: Any) -> Tensor:
    packed = zlib.compress(tokenizer.backend_tokenizer.to_str().encode(), 6)
    return torch.frombuffer(bytearray(packed), dtype=torch.uint8)


@torch.no_grad()
def pack_encoder(
    model: PreTrainedModel, tokenizer: Any, precision: Precision, pooling: str, texts: Sequence[str]
) -> SentenceEncoder:
    """Pack an encoder, calibrated on `texts`. Those must be public, since the result is."""
    tokenizer_json = compressed_tokenizer(tokenizer)
    encoder = SentenceEncoder(encoder_settings(model, precision, len(tokenizer_json), pooling))
    rows = tokenizer(list(texts), truncation=True, max_length=MAX_TOKENS)["input_ids"]
    moments = input_moments(model, rows)
    for (name, (shape, bits, _)), packed in zip(
        encoder.settings["tensors"].items(), encoder.tensors, strict=True
    ):
        weight = model.get_parameter(name)
        if bits == 16:
            packed.load_state_dict({"codes": weight[: shape[0]] if shape else weight})
        else:
            packed.load_state_dict(
                gptq(weight, moments.get(name, torch.eye(weight.shape[1])), bits)
            )
    table = model.get_input_embeddings().weight
    counts = torch.tensor([token for row in rows for token in row]).bincount(minlength=len(table))
    common = (
        counts.argsort(descending=True, stable=True)[: encoder.settings["common"]].sort().values
    )
    mean = table.mean(0)
    encoder.vocabulary.load_state_dict(rounded_vocabulary(table, mean, precision.vocabulary_bits))
    encoder.vocabulary_mean.copy_(mean)
    encoder.common_ids.copy_(common)
    encoder.common_rows.copy_(table[common])
    encoder.tokenizer_json.copy_(tokenizer_json)
    return encoder
