"""Estimate every tensor's K-FAC factors by forward and backward passes, a layer at a time.

K-FAC (Martens and Grosse, 2015) approximates a weight's Fisher matrix by the Kronecker product of
two second moments: of the layer's inputs, and of the gradients at its outputs.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from mediator_hf.checkpoints.model.streaming import hook_outside_reads, parameter_names, products_in
from mediator_hf.heap import limit_heap
from mediator_hf.job.batches import PackedBatch
from mediator_hf.job.fidelity import divergence
from mediator_hf.job.resume_cache import save
from mediator_hf.progress import counter, part, track
from mediator_hf.runtime.routed_modules import is_linear
from mediator_hf.runtime.routers import decoder_layers

from .effort import Effort
from .moments import Moments, embedding_moments, linear_moments, parameter_moments
from .sensitivity import KroneckerFactor, Sensitivity, as_matrix

# The probabilities of this many positions fit in a processor's cache.
CHUNK = 32
# The forward passes take this share of a batch's time.
FORWARD_SHARE = 0.35

Listener = Callable[[str, Sensitivity], None]


def output_gradients_(
    logits: Tensor, centre: Tensor, noise_ratio: float, generator: torch.Generator
) -> Tensor:
    """Overwrite an expert's logits, [positions, vocabulary], with the gradients to backpropagate.

    They are the sum of two terms. One is the gradient of KL(centre || expert): errors in the
    direction that the expert learned add up over the layers, so they matter most. The other is
    noise whose covariance is the softmax's Fisher matrix, with `noise_ratio` times the norm, and
    covers every other direction. The sum has about the norm of the noise alone, so that the factors
    keep the Fisher's scale.
    """
    for start in range(0, len(logits), CHUNK):
        rows = slice(start, start + CHUNK)
        probabilities = logits[rows].float().softmax(-1)
        # Windows of one sequence of signs are as uncorrelated as separate draws, and far cheaper.
        signs = torch.randint(2, (sum(probabilities.shape) - 1,), generator=generator) * 2.0 - 1
        noise = probabilities.sqrt().mul_(signs.to(logits.device).unfold(0, logits.shape[1], 1))
        noise.addcmul_(probabilities, noise.sum(-1, keepdim=True), value=-1)
        kl_gradient = probabilities.sub_(centre[rows].float().softmax(-1))
        kl_gradient *= (noise.norm() / kl_gradient.norm()).nan_to_num(0.0, 0.0)
        logits[rows] = kl_gradient.add_(noise, alpha=noise_ratio).div_(math.hypot(1, noise_ratio))
    return logits


class Calibration:
    """This measures the sensitivity of each `wanted` tensor of a streamed model.

    It hands each to the `listener` in the last backward pass, and then drops it. The sums of
    earlier batches wait in `folder`, so memory does not grow with the tokens.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        wanted: set[str],
        effort: Effort,
        listener: Listener,
        folder: Path,
    ) -> None:
        self.model, self.wanted, self.effort = model, wanted, effort
        self.listener, self.folder = listener, folder
        self.names = parameter_names(model)
        # A tensor that is tied to another is used more than once in a pass.
        self.uses = Counter(name for names in self.names.values() for name in names.values())
        self.uses_left, self.is_last_batch, self.positions = self.uses.copy(), False, 0
        # These files hold the sums of earlier batches, by tensor and use.
        self.waiting: dict[tuple[str, int], Path] = {}
        # These are the sums of the uses that the last batch has passed, by tensor.
        self.finished: dict[str, Moments] = {}
        self.advance: Callable[[], None] = lambda: None

    def run(
        self, batches: Sequence[PackedBatch], seed: int, centre: PreTrainedModel, dtype: torch.dtype
    ) -> float:
        """Calibrate on the batches, and return KL(expert || centre) per token."""
        for module in self.names:
            module.register_forward_pre_hook(self._watch_parameters)
            module.register_forward_hook(self._watch_output)
        hook_outside_reads(self.model, self._watched)
        for layer in decoder_layers(self.model)[1]:
            layer.forward = partial(self._recomputed, layer.forward)
        generator, total = torch.Generator().manual_seed(seed), 0.0
        for batch in track(batches):
            self.uses_left, self.is_last_batch = self.uses.copy(), batch is batches[-1]
            with part(0, FORWARD_SHARE), products_in(dtype, batch.input_ids.device):
                reference = batch.logits(centre)
                with torch.enable_grad():
                    logits = batch.logits(self.model)
            self.positions += len(logits)
            total += divergence(logits.detach(), reference)
            noise_ratio = self.effort.noise_ratio
            gradients = output_gradients_(logits.detach(), reference, noise_ratio, generator)
            del reference
            with part(FORWARD_SHARE, 1):
                self.advance = counter(len(self.wanted))
                logits.backward(gradients)
            del logits, gradients
            limit_heap(self.model.num_parameters() * torch.bfloat16.itemsize)
        # Some of their modules never ran, or not on the last batch.
        for (name, _), path in self.waiting.items():
            self._finish_use(name, _taken(path))
        for name in list(self.finished):
            self._report(name)
        return total / self.positions

    @staticmethod
    def _recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Keep only a layer's inputs, and read its weights again on the way back."""

        def run(*values: Any) -> Any:
            return forward(
                *values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True))
            )

        return checkpoint(run, *args, *kwargs.values(), use_reentrant=True)

    def _watched(self, name: str, parameter: Tensor) -> Tensor:
        """Return a parameter as a leaf whose gradient is recorded, if it is wanted."""
        if not torch.is_grad_enabled() or name not in self.wanted:
            return parameter
        leaf = parameter.detach().requires_grad_()
        leaf.register_hook(lambda grad: self._record(name, parameter_moments(as_matrix(grad))))
        return leaf

    def _watch_parameters(self, module: Any, args: Any) -> None:
        """Watch a module's parameters, but for a weight that `_watch_output` measures."""
        by_output = is_linear(module) or type(module).forward is nn.Embedding.forward
        for attribute, name in self.names[module].items():
            if not (by_output and attribute == "weight"):
                module._parameters[attribute] = self._watched(name, module._parameters[attribute])

    def _watch_output(self, module: Any, args: Any, output: Any) -> Any:
        """Have the gradient at the output of a linear layer or an embedding recorded."""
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
                lambda grad: self._record(name, embedding_moments(ids, as_matrix(grad), rows))
            )
        # A copy, since some models go on to scale their embeddings in place.
        return output.clone() if embeds else None

    def _record_linear(
        self, name: str, inputs: list[Tensor], transposed: bool, grad: Tensor
    ) -> None:
        """Record a linear layer's moments. Its inputs come in a list, so they can be freed."""
        moments = linear_moments(as_matrix(inputs.pop()), as_matrix(grad))
        self._record(name, moments.transposed() if transposed else moments)

    def _record(self, name: str, moments: Moments) -> None:
        """Add one use's moments to those of earlier batches, and report a finished tensor."""
        # A module that runs several times is judged by its last run.
        if self.uses_left[name] <= 0 or not math.isfinite(moments.total):
            return
        use = name, self.uses_left[name]
        self.uses_left[name] -= 1
        self.advance()
        if use in self.waiting:
            moments += _taken(self.waiting[use])
        if not self.is_last_batch:
            save(moments, self.waiting.setdefault(use, self.folder / str(len(self.waiting))))
            return
        self.waiting.pop(use, None)
        self._finish_use(name, moments)
        if not self.uses_left[name]:
            self._report(name)

    def _finish_use(self, name: str, moments: Moments) -> None:
        moments = moments.by_effect() if self.uses[name] > 1 else moments
        self.finished[name] = self.finished[name] + moments if name in self.finished else moments

    def _report(self, name: str) -> None:
        moments = self.finished.pop(name)
        rows, columns = (
            KroneckerFactor.of(side, self.effort.rank) for side in (moments.rows, moments.columns)
        )
        self.listener(name, Sensitivity(rows, columns, moments.total / self.positions / 2))


def _taken(path: Path) -> Moments:
    """Load saved moments, and delete their file."""
    moments: Moments = torch.load(path, weights_only=False)
    path.unlink()
    return moments
