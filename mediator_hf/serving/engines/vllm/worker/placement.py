"""Find where vLLM's model holds each stored tensor, and prove it by the centre's own numbers.

vLLM renames, fuses and splits weights as it loads them, and a few families also reorder or scale
them. So a part is accepted only if its module computes what the checkpoint says that it should.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor, nn
from vllm.config import ModelConfig
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    LinearBase,
    QKVParallelLinear,
    RowParallelLinear,
)
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding
from vllm.model_executor.models.utils import PPMissingLayer

from mediator_hf.exporting.vllm_manifest import Capacity
from mediator_hf.runtime.errors import OptionError
from mediator_hf.runtime.files import SHARDS, WEIGHTS, find_files

from .parts import Matrix, Vector
from .sites import EmbeddingSite, HeadSite, LinearSite, NormSite, Site

# The relative error of a right part is below these. That of a wrong one is about 1.4.
TOLERANCE, QUANTISED_TOLERANCE = 0.03, 0.5
SAMPLED_ROWS, SAMPLED_TOKENS = 64, 4


class Share(NamedTuple):
    """A worker's `outputs` of a weight with `height` in all, which lie from its column `start`."""

    height: int
    outputs: range
    start: int


def place(model: nn.Module, config: ModelConfig, capacity: Capacity, like: Tensor) -> list[Site]:
    """Return a site for each module of `model` that holds any of the capacity's tensors."""
    placer = Placer(model, config, capacity, like)
    parameters = defaultdict(set)
    for name in capacity.tensors:
        owner, _, parameter = name.rpartition(".")
        parameters[owner].add(parameter)
    for owner, names in parameters.items():
        if not ({"weight"} <= names <= {"weight", "bias"} and placer.place(owner)):
            raise OptionError(
                f"vLLM does not hold {owner} as transformers does, so its deltas cannot be "
                "applied. --engine transformers runs them all."
            )
    return [*placer.sites.values()]


def _shares(layer: Any) -> list[Share]:
    """Return this worker's share of each weight that a linear layer or a head fuses."""
    if isinstance(layer, VocabParallelEmbedding):
        rows = layer.shard_indices
        outputs = range(rows.org_vocab_start_index, rows.org_vocab_end_index)
        return [Share(layer.org_vocab_size, outputs, 0)]
    if not isinstance(layer, ColumnParallelLinear):
        heights = sizes = layer.output_partition_sizes
        rank, workers = 0, 1
    else:
        sizes, rank, workers = layer.output_partition_sizes, layer.tp_rank, layer.tp_size
        heights = [size * workers for size in sizes]
    if isinstance(layer, QKVParallelLinear):
        # With fewer heads than workers, several workers hold the same keys and values.
        heights[1:3] = [height // layer.num_kv_head_replicas for height in heights[1:3]]
    shares = []
    for height, size, start in zip(heights, sizes, accumulate([0, *sizes]), strict=False):
        first = rank * (height // size) // workers * size
        shares.append(Share(height, range(first, first + size), start))
    return shares


def _as_one_weight(shares: list[Share]) -> list[Share]:
    """Return the shares for a checkpoint that has the weights fused already, one after another."""
    height = sum(share.height for share in shares)
    if all(len(share.outputs) == share.height for share in shares):
        return [Share(height, range(height), 0)]
    offsets = accumulate([0, *(share.height for share in shares)])
    return [
        Share(height, range(offset + outputs.start, offset + outputs.stop), start)
        for (_, outputs, start), offset in zip(shares, offsets, strict=False)
    ]


def _inputs(layer: Any) -> range:
    if not isinstance(layer, RowParallelLinear):
        return range(layer.input_size)
    size = layer.input_size_per_partition
    return range(layer.tp_rank * size, (layer.tp_rank + 1) * size)


class Placer:
    """Gathers the `sites` of `model`, by module and kind. Inputs are to be `like` this tensor."""

    def __init__(
        self, model: nn.Module, config: ModelConfig, capacity: Capacity, like: Tensor
    ) -> None:
        folder = Path(config.model)
        self.modules = dict(model.named_modules(remove_duplicate=False))
        mapper = getattr(model, "hf_to_vllm_mapper", None)
        self.renamed = mapper.get_rename_mapper().map_name if mapper else lambda name: name
        # They are mapped, so only the rows that are sampled are read from the disk.
        files = [safe_open(folder / name, "pt") for name in find_files([WEIGHTS, SHARDS], folder)]
        self.files = {key: file for file in files for key in file.keys()}  # noqa: SIM118
        self.tensors, self.like, self.hidden_size = capacity.tensors, like, config.get_hidden_size()
        self.head = capacity.head
        self.tolerance = QUANTISED_TOLERANCE if config.quantization else TOLERANCE
        self.sites: dict[tuple[nn.Module, type[Site]], Site] = {}

    def place(self, owner: str) -> bool:
        """Place the tensors of the stock module `owner`, and return whether that was possible."""
        weight, bias = f"{owner}.weight", f"{owner}.bias"
        names = [weight, bias] if bias in self.tensors else [weight]
        if any(self.tensors[name].stored_as not in self.files for name in names):
            return False
        lineage, tied_to = self._lineage(weight), self.tensors[weight].stored_as
        if owner == self.head and lineage[-1] is None:
            # Some families have no head, and multiply by their embedding.
            lineage = self._lineage(tied_to)
        if any(isinstance(module, PPMissingLayer) for module in lineage):
            # Another stage of the pipeline has it.
            return True
        *_, parent, module = lineage
        if module is None:
            return parent is not None and self._place_fused(parent, names)
        is_head = owner == self.head and isinstance(module, VocabParallelEmbedding)
        if is_head or isinstance(module, LinearBase):
            return self._place_linear(module, _as_one_weight(_shares(module)), names)
        if isinstance(module, VocabParallelEmbedding | nn.Embedding):
            return self._place_embedding(module, weight)
        try:
            return self._place_norm(module, names)
        except TypeError:
            # It needs more than one input, as a gated norm does.
            return False

    def _lineage(self, name: str) -> list[nn.Module | None]:
        """Return vLLM's modules from the model down to that of a saved tensor, or None for each."""
        path = self.renamed(name).split(".")[:-1]
        return [self.modules.get(".".join(path[:end])) for end in range(len(path) + 1)]

    def _place_fused(self, parent: nn.Module, names: list[str]) -> bool:
        """Look for a weight among those that its siblings fuse."""
        found = [
            (layer, share)
            for layer, share in self._fused_shares(parent)
            if self._computes(layer, share, names[0])
        ]
        return len(found) == 1 and self._place_linear(found[0][0], [found[0][1]], names)

    @staticmethod
    def _fused_shares(parent: nn.Module) -> Iterator[tuple[nn.Module, Share]]:
        for layer in parent.children():
            if isinstance(layer, LinearBase) and len(shares := _shares(layer)) > 1:
                yield from ((layer, share) for share in shares)

    def _place_linear(self, layer: Any, shares: list[Share], names: list[str]) -> bool:
        kind = HeadSite if isinstance(layer, VocabParallelEmbedding) else LinearSite
        weight, *biases = names
        # Workers sum a row-parallel layer's outputs, so only the first adds the bias.
        adds_bias = not isinstance(layer, RowParallelLinear) or layer.tp_rank == 0
        # With a small vocabulary, a worker's share of the head may be all padding.
        for share in filter(lambda share: share.outputs, shares):
            if not self._computes(layer, share, weight):
                return False
            site, (_, outputs, start) = self.sites.setdefault((layer, kind), kind(layer)), share
            site.matrices.append(
                Matrix(weight, self.tensors[weight], outputs, _inputs(layer), start)
            )
            for bias in biases if adds_bias else ():
                centre, unshifted = self._read(bias), torch.zeros(len(outputs))
                held = None if layer.bias is None else layer.bias[start : start + len(outputs)]
                if held is None or not self._agree(held, centre[outputs.start : outputs.stop]):
                    return False
                site.vectors.append(
                    Vector(bias, self.tensors[bias], centre, outputs, unshifted, start)
                )
        return True

    def _computes(self, layer: Any, share: Share, name: str) -> bool:
        """Return whether some columns of a layer's output are the product with a stored weight."""
        tensor, inputs = self.tensors[name], _inputs(layer)
        shape = tensor.shape[::-1] if tensor.transposed else tensor.shape
        if shape != [share.height, layer.input_size]:
            return False
        weight = self._read(name).T if tensor.transposed else self._read(name)
        x, rows = self._sample(len(inputs)), self._some_of(len(share.outputs))
        block = weight[rows + share.outputs.start, inputs.start : inputs.stop]
        found = layer.quant_method.apply(layer, x, None).cpu()[:, rows + share.start]
        return self._agree(found, x.cpu().float() @ block.float().T)

    def _place_embedding(self, module: nn.Module, name: str) -> bool:
        height, width = self.tensors[name].shape
        matrix = Matrix(name, self.tensors[name], range(height), range(width))
        self.sites[module, EmbeddingSite] = EmbeddingSite(module, [matrix])
        ids = self._some_of(height)
        return self._agree(module(ids.to(self.like.device)), self._read(name)[ids])

    def _place_norm(self, module: Any, names: list[str]) -> bool:
        """Accept a module whose output is linear in its weight, entry by entry, plus its bias."""
        parameters = [getattr(module, name.rpartition(".")[2], None) for name in names]
        centres = [self._read(name).float() for name in names]
        for parameter, centre in zip(parameters, centres, strict=True):
            if parameter is None or centre.ndim != 1 or not self._agree(parameter, centre):
                return False
        width = len(centres[0])
        weight, *biases = (parameter.data for parameter in parameters if parameter is not None)

        def output(*values: Tensor) -> Tensor:
            for parameter, value in zip([weight, *biases], values, strict=True):
                parameter.copy_(value)
            return module(self._sample(width)).cpu().float()

        no_bias, tried = [torch.zeros(width)] * len(biases), torch.linspace(-2, 3, width)
        # Most norms scale by their weight, and Gemma's by one more than that.
        offset = float(output(torch.zeros(width), *no_bias).any())
        normalised = output(torch.full([width], 1 - offset), *no_bias)
        expected = normalised * (tried + offset) + len(biases) * tried.flip(0)
        is_linear = self._agree(output(tried, *[tried.flip(0)] * len(biases)), expected)
        on_centre = [centres[0] + offset, *centres[1:]]
        vectors = [
            Vector(name, self.tensors[name], centre, range(width), values)
            for name, centre, values in zip(names, centres, on_centre, strict=True)
        ]
        self.sites[module, NormSite] = NormSite(
            module, vectors, 1 - offset, width == self.hidden_size
        )
        return is_linear

    def _read(self, name: str) -> Tensor:
        key = self.tensors[name].stored_as
        tensor = self.files[key].get_tensor(key)
        # Vectors are kept, and must outlive the file.
        return tensor.clone() if tensor.ndim == 1 else tensor

    def _sample(self, width: int) -> Tensor:
        """Return the same random tokens at every call, and in every worker."""
        generator = torch.Generator().manual_seed(0)
        return torch.randn(SAMPLED_TOKENS, width, generator=generator).to(self.like)

    @staticmethod
    def _some_of(count: int) -> Tensor:
        return torch.randperm(count, generator=torch.Generator().manual_seed(0))[:SAMPLED_ROWS]

    def _agree(self, found: Tensor, expected: Tensor) -> bool:
        if found.shape != expected.shape:
            return False
        error = (found.cpu().float() - expected.float()).norm()
        return bool(error <= self.tolerance * expected.float().norm())
