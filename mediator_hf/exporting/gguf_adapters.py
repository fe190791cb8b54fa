"""Read and rewrite adapters in GGUF, once llama.cpp's converter has named their tensors."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import gguf
import numpy as np

from .manifest import PROBE_SCALE

Q8_0 = gguf.GGMLQuantizationType.Q8_0
BLOCK, BLOCK_BYTES = gguf.GGML_QUANT_SIZES[Q8_0]

Pair = tuple[np.ndarray, np.ndarray]


def _rank_axis(name: str) -> int:
    """Return the axis of lora_a that has the rank. In lora_b it is always the last."""
    return -1 if name.endswith("token_embd.weight") else -2


@dataclass
class GgufAdapter:
    """An adapter whose `factors` hold lora_a and lora_b by the name of the model's tensor.

    llama.cpp applies them unscaled.
    """

    architecture: str
    factors: dict[str, Pair]

    @classmethod
    def read(cls, path: Path) -> Self:
        reader = gguf.GGUFReader(path)
        arrays = {tensor.name: np.array(tensor.data) for tensor in reader.tensors}
        names = [name.removesuffix(".lora_a") for name in arrays if name.endswith(".lora_a")]
        factors = {name: (arrays[f"{name}.lora_a"], arrays[f"{name}.lora_b"]) for name in names}
        return cls(reader.fields[gguf.Keys.General.ARCHITECTURE].contents(), factors)

    def write(self, path: Path, dtype: str, quantize: bool = False) -> None:
        """Write the factors in `dtype`, or with `quantize` in Q8_0 where their shapes allow it."""
        path.parent.mkdir(exist_ok=True)
        writer = gguf.GGUFWriter(path, self.architecture)
        writer.add_type(gguf.GGUFType.ADAPTER)
        writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
        # Any other alpha is divided by each matrix's own rank.
        writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 0.0)
        for name, pair in self.factors.items():
            pair = _in_whole_blocks(name, pair) if quantize else pair
            for suffix, factor in zip(("lora_a", "lora_b"), pair, strict=True):
                if quantize and factor.shape[-1] % BLOCK == 0:
                    packed = gguf.quantize(factor, Q8_0)
                    writer.add_tensor(f"{name}.{suffix}", packed, raw_dtype=Q8_0)
                else:
                    writer.add_tensor(f"{name}.{suffix}", factor.astype(dtype))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    def probes(self) -> dict[str, dict[str, Pair]]:
        """Return large random factors of rank 1, grouped by kind of tensor, such as attn_q."""
        generator, by_kind = np.random.default_rng(0), defaultdict[str, dict[str, Pair]](dict)
        for name, (first, second) in self.factors.items():
            shapes = first.take([0], _rank_axis(name)).shape, second[..., :1].shape
            signs = [-PROBE_SCALE, PROBE_SCALE]
            first, second = (generator.choice(signs, shape) for shape in shapes)
            by_kind[name.split(".")[-2]][name] = first, second
        return by_kind


def _in_whole_blocks(name: str, pair: Pair) -> Pair:
    """Pad the rank with zeros to a multiple of 32, if Q8_0 then takes less room than before."""
    rank = pair[1].shape[-1]
    padded = rank + -rank % BLOCK
    first, second = (factor.size // rank for factor in pair)
    # Unpadded, a factor whose last axis is the rank stays in 16-bit floats.
    q8_bytes = BLOCK_BYTES / BLOCK
    first_bytes = 2 if _rank_axis(name) == -1 else q8_bytes
    if padded * q8_bytes * (first + second) >= rank * (first_bytes * first + 2 * second):
        return pair

    def pad(factor: np.ndarray, axis: int) -> np.ndarray:
        widths = [(0, 0)] * factor.ndim
        widths[axis] = (0, padded - rank)
        return np.pad(factor, widths)

    return pad(pair[0], _rank_axis(name)), pad(pair[1], -1)
