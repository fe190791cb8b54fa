"""A LoRA adapter read as the full model that PEFT would run, one tensor at a time."""

import re
from collections import defaultdict

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..runtime.errors import CheckpointError
from .adapter_options import AdapterOptions
from .architecture import Architecture
from .problems import some
from .tensor_files import TensorFiles
from .weights import Renamer, Weights, check_headers

_LORA_KEY = re.compile(r"(.+)\.lora_(?:embedding_)?(A|B|magnitude_vector)(?:\.weight)?")
_WRAPPER = re.compile(r"\.(base_layer|original_module|modules_to_save)(?=\.)")


class AdapterWeights:
    def __init__(
        self,
        files: TensorFiles,
        architecture: Architecture,
        options: AdapterOptions,
        parent: Weights,
    ) -> None:
        self._files, self._model = files, architecture.model
        self._options, self._parent = options, parent
        # By tensor name: the keys of its LoRA parts, and the key of a tensor saved whole.
        self._parts: dict[str, dict[str, str]] = defaultdict(dict)
        self._whole: dict[str, str] = {}
        self._sort_keys(architecture)
        self.headers = parent.headers | {n: files.headers[k] for n, k in self._whole.items()}
        check_headers(self.headers, architecture)
        for name in self._parts:
            self._check_parts(name)

    def read(self, name: str) -> Tensor:
        weight = self._underlying(name)
        if name not in self._parts:
            return weight
        weight = torch.addmm(weight.float(), *self._factors(name))
        if key := self._parts[name].get("magnitude_vector"):
            inputs = 0 if self._is_transposed(name) else 1
            magnitude = self._files.read(key).float().unsqueeze(inputs)
            weight *= magnitude / weight.norm(dim=inputs, keepdim=True)
        return weight

    def factors(self, name: str) -> tuple[Tensor, Tensor] | None:
        if name not in self._parts or self._options.dora:
            return None
        # PEFT saves a copy of each embedding that it adapts, usually an unchanged one.
        if name in self._whole and not torch.equal(
            self._underlying(name).float(), self._parent.read(name).float()
        ):
            return None
        return self._factors(name)

    def same(self, name: str, other: str) -> bool:
        if {name, other}.isdisjoint([*self._parts, *self._whole]):
            return self._parent.same(name, other)
        return torch.allclose(self.read(name).float(), self.read(other).float(), rtol=0, atol=1e-7)

    def _underlying(self, name: str) -> Tensor:
        return (
            self._files.read(self._whole[name]) if name in self._whole else self._parent.read(name)
        )

    def _factors(self, name: str) -> tuple[Tensor, Tensor]:
        down, up = (self._files.read(self._parts[name][part]).float() for part in "AB")
        up = up * self._options.scaling(name.removesuffix(".weight"))
        return (down.T.contiguous(), up.T.contiguous()) if self._is_transposed(name) else (up, down)

    def _is_transposed(self, name: str) -> bool:
        module = self._model.get_submodule(name.removesuffix(".weight"))
        return isinstance(module, (Conv1D, nn.Embedding))

    def _sort_keys(self, architecture: Architecture) -> None:
        rename = Renamer(architecture)
        shared: dict[str, str] = {}  # loaded into the base's own parameter, so into its twin too
        copies: dict[str, str] = {}  # modules_to_save: loaded into a copy
        homeless = []
        for key in self._files.headers:
            path = key.removeprefix("base_model.model.")
            lora = _LORA_KEY.fullmatch(path)
            name, conversion = rename(f"{lora[1]}.weight" if lora else _WRAPPER.sub("", path))
            if conversion or name not in architecture.tensors:
                homeless.append(path)
            elif lora:
                self._parts[name][lora[2]] = key
            elif self._options.saves_copy_of(name) and ".original_module." not in path:
                copies[name] = key
            else:
                shared[name] = key
        if homeless := architecture.without_stale(homeless):
            raise CheckpointError(
                f"the adapter has tensors that match no layer of the base: {some(homeless, 2)}"
            )
        if not (self._parts or shared or copies):
            raise CheckpointError("the adapter holds no tensors")
        for saved in (shared, copies) if self._options.keeps_tying else (shared,):
            for pair in architecture.aliases.items():
                for absent, present in (pair, pair[::-1]):
                    if absent not in saved and present in saved and self._parent.same(*pair):
                        saved[absent] = saved[present]
        self._whole = shared | copies

    def _check_parts(self, name: str) -> None:
        module = name.removesuffix(".weight")
        layer = self._model.get_submodule(module)
        if self.headers[name].ndim != 2 or (self._options.dora and isinstance(layer, nn.Embedding)):
            variant = "DoRA" if self._options.dora else "LoRA"
            raise CheckpointError(
                f"{variant} on {module} ({type(layer).__name__}) is not supported"
            )
        outputs, inputs = self.headers[name].shape[:: -1 if self._is_transposed(name) else 1]
        rank = self._options.rank_of(module)
        expected = {"A": [rank, inputs], "B": [outputs, rank]}
        if self._options.dora:
            expected["magnitude_vector"] = [outputs]
        found = {p: list(self._files.headers[key].shape) for p, key in self._parts[name].items()}
        if found != expected:
            raise CheckpointError(
                f"the adapter's tensors for {module} are {found}, "
                f"but its config and the base call for {expected}"
            )
