"""Estimates every tensor's K-FAC factors in one forward and one backward pass, a layer at a time.

K-FAC (Martens and Grosse, 2015) approximates a weight's Fisher matrix by the Kronecker product of
two second moments: of the layer's inputs, and of the gradients at its outputs.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from mediator_hf.checkpoints.streaming import on_borrowing, parameter_names
from mediator_hf.devices import has_native_bfloat16
from mediator_hf.job.batches import PackedBatch
from mediator_hf.job.fidelity import divergence
from mediator_hf.runtime.routed_modules import is_linear
from mediator_hf.runtime.routers import decoder_layers

from .sensitivity import KroneckerFactor, Sensitivity, as_matrix

# Wider factors keep only their diagonal: a few thousand tokens say little of their correlations.
WIDEST_CORRELATED = 4096
CHUNK = 128

Listener = Callable[[str, Sensitivity], None]


@dataclass
class Moments:
    """A tensor's two K-FAC factors, and the sum over tokens of its gradient's squared norm."""

    rows: Tensor
    columns: Tensor
    total: float

    def __add__(self, other: "Moments") -> "Moments":
        def add(first: Tensor, second: Tensor) -> Tensor:
            if first.ndim != second.ndim:
                first, second = (
                    factor.diag() if factor.ndim == 1 else factor for factor in (first, second)
                )
            return first + second

        total = self.total + other.total
        return Moments(add(self.rows, other.rows), add(self.columns, other.columns), total)


def second_moment(vectors: Tensor, weights: Tensor, correlated: bool) -> Tensor:
    if correlated and vectors.shape[1] <= WIDEST_CORRELATED:
        scaled = vectors * weights.sqrt()[:, None]
        with quick_products(vectors.device):
            return (scaled.T @ scaled).float()
    chunks = zip(vectors.split(CHUNK), weights.split(CHUNK), strict=True)
    return torch.stack([weight @ chunk.float().square() for chunk, weight in chunks]).sum(0)


def token_weights(weight_gradient_norms: Tensor, norms: Tensor) -> Tensor:
    """Each token's unit vector counts by the norm of its weight gradient.

    By the squared norm, a handful of tokens would decide the factor.
    """
    return (weight_gradient_norms / norms.square()).nan_to_num(0.0, 0.0)


def linear_moments(inputs: Tensor, gradients: Tensor) -> Moments:
    input_norms, gradient_norms = inputs.norm(dim=1).float(), gradients.norm(dim=1).float()
    # A token's weight gradient is an outer product, whose norm is the product of the norms.
    norms = input_norms * gradient_norms
    # A widening layer feeds an elementwise function, which leaves its gradients uncorrelated.
    widens = gradients.shape[1] > 2 * inputs.shape[1]
    return Moments(
        second_moment(gradients, token_weights(norms, gradient_norms), not widens),
        second_moment(inputs, token_weights(norms, input_norms), True),
        float(norms.square().sum()),
    )


def embedding_moments(ids: Tensor, gradients: Tensor, rows: int) -> Moments:
    norms = gradients.norm(dim=1).float()
    by_row = torch.bincount(ids.cpu(), norms.cpu(), rows).to(norms)
    columns = second_moment(gradients, token_weights(norms, norms), True)
    return Moments(by_row, columns, float(norms.square().sum()))


def parameter_moments(gradient: Tensor) -> Moments:
    """For any other parameter, only its summed gradient is known."""
    squares = as_matrix(gradient).square()
    columns = squares.sum(0) if len(squares) > 1 else squares.mean().expand(squares.shape[1])
    return Moments(squares.sum(1), columns, float(squares.sum()))


def output_gradients_(
    logits: Tensor, shared: Tensor, noise_ratio: float, generator: torch.Generator
) -> Tensor:
    """Overwrite an expert's logits with the gradients to backpropagate, the sum of two terms.

    One is the gradient of KL(shared || expert): errors in the direction that the expert learned
    add up over the layers, so they matter most. The other is noise whose covariance is the
    softmax's Fisher matrix, with `noise_ratio` times the norm, and covers every other direction.
    The sum has about the norm of the noise alone, so that the factors keep the Fisher's scale.
    """
    for start in range(0, len(logits), CHUNK):
        rows = slice(start, start + CHUNK)
        probabilities = logits[rows].float().softmax(-1)
        signs = torch.empty(probabilities.shape).bernoulli_(generator=generator).mul_(2).sub_(1)
        noise = probabilities.sqrt().mul_(signs.to(logits.device))
        noise.addcmul_(probabilities, noise.sum(-1, keepdim=True), value=-1)
        kl_gradient = probabilities - shared[rows].float().softmax(-1)
        kl_gradient *= (noise.norm() / kl_gradient.norm()).nan_to_num(0.0, 0.0)
        logits[rows] = kl_gradient.add_(noise, alpha=noise_ratio).div_(math.hypot(1, noise_ratio))
    return logits


def quick_products(device: torch.device, wanted: bool = True) -> torch.autocast:
    """bfloat16 is precise enough for statistics."""
    native = wanted and has_native_bfloat16(device)
    return torch.autocast(device.type, torch.bfloat16, enabled=native, cache_enabled=False)


class Calibration:
    """Hands each tensor's sensitivity to a listener in the backward pass, then drops it."""

    def __init__(
        self, model: PreTrainedModel, wanted: set[str], listener: Listener, regular: bool = True
    ) -> None:
        self.regular = regular
        self.model, self.wanted, self.listener = model, wanted, listener
        self.names = parameter_names(model)
        self.uses = Counter(name for own in self.names.values() for name in own.values())
        self.pending: dict[str, Moments] = {}
        self.positions = 1
        # KL(expert || shared), per token.
        self.divergence = 0.0

    def run(
        self, packed_batch: PackedBatch, seed: int, shared: PreTrainedModel, noise_ratio: float
    ) -> None:
        """`shared` is the model that the expert's deltas will be added to."""
        for module in self.names:
            module.register_forward_pre_hook(self._watch_parameters)
            module.register_forward_hook(self._watch_output)
        on_borrowing(self.model, self._watched)
        for layer in decoder_layers(self.model)[1]:
            layer.forward = partial(self._recomputed, layer.forward)
        # Recurrences, and experts that are written by hand, do not all survive autocast.
        with quick_products(packed_batch.input_ids.device, self.regular):
            reference = packed_batch.logits(shared)
            with torch.enable_grad():
                logits = packed_batch.logits(self.model)
        self.positions = len(logits)
        self.divergence = divergence(logits.detach(), reference) / len(logits)
        gradients = output_gradients_(
            logits.detach(), reference, noise_ratio, torch.Generator().manual_seed(seed)
        )
        del reference
        logits.backward(gradients)
        # Some of their modules never ran.
        for name in list(self.pending):
            self._report(name, self.pending.pop(name))

    @staticmethod
    def _recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Keep only a layer's inputs, and read its weights again on the way back."""

        def run(*values: Any) -> Any:
            return forward(
                *values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True))
            )

        return checkpoint(run, *args, *kwargs.values(), use_reentrant=True)

    def _watched(self, name: str, parameter: Tensor) -> Tensor:
        if not torch.is_grad_enabled() or name not in self.wanted:
            return parameter
        leaf = parameter.detach().requires_grad_()
        leaf.register_hook(lambda gradient: self._record(name, parameter_moments(gradient)))
        return leaf

    def _watch_parameters(self, module: Any, args: Any) -> None:
        by_output = is_linear(module) or type(module).forward is nn.Embedding.forward
        for own, name in self.names[module].items():
            if not (by_output and own == "weight"):
                module._parameters[own] = self._watched(name, module._parameters[own])

    def _watch_output(self, module: Any, args: Any, output: Any) -> Any:
        if not torch.is_grad_enabled():
            return None
        embeds = isinstance(module, nn.Embedding) and isinstance(output, Tensor)
        if embeds and not output.requires_grad:
            output = output.detach().requires_grad_()
        name = self.names[module].get("weight")
        if not getattr(output, "requires_grad", False):
            return None
        if name in self.wanted and is_linear(module):
            inputs = [args[0].detach()]
            output.register_hook(
                partial(self._record_linear, name, inputs, isinstance(module, Conv1D))
            )
        elif name in self.wanted and type(module).forward is nn.Embedding.forward:
            ids, rows = args[0].flatten(), module.num_embeddings
            output.register_hook(
                lambda g: self._record(name, embedding_moments(ids, as_matrix(g), rows))
            )
        # A copy, since some models go on to scale their embeddings in place.
        return output.clone() if embeds else None

    def _record_linear(
        self, name: str, inputs: list[Tensor], transposed: bool, grad: Tensor
    ) -> None:
        moments = linear_moments(as_matrix(inputs.pop()), as_matrix(grad))
        if transposed:
            moments.rows, moments.columns = moments.columns, moments.rows
        self._record(name, moments)

    def _record(self, name: str, moments: Moments) -> None:
        # A module that runs several times is judged by its last run.
        if self.uses[name] <= 0 or not math.isfinite(moments.total):
            return
        # Each factor's trace becomes `total`, so that the uses of a tied tensor add up by effect.
        for factor in ("rows", "columns"):
            values = getattr(moments, factor)
            trace = values.sum() if values.ndim == 1 else values.trace()
            setattr(moments, factor, values * (moments.total / trace).nan_to_num(0.0, 0.0))
        if name in self.pending:
            moments += self.pending.pop(name)
        self.uses[name] -= 1
        if self.uses[name]:
            self.pending[name] = moments
        else:
            self._report(name, moments)

    def _report(self, name: str, moments: Moments) -> None:
        strength = moments.total / self.positions / 2
        self.listener(
            name,
            Sensitivity(KroneckerFactor(moments.rows), KroneckerFactor(moments.columns), strength),
        )
