"""Define engine.json of an export for vLLM, which says what its workers must make room for."""

import re
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, FiniteFloat, model_validator

from mediator_hf.runtime.files import CONFIG

from .manifest import ROUTER, ManifestFile

EXPERTS = "experts"
# Exports name these by their paths, so neither may move.
PLUGIN_CHECK = "mediator_hf.serving.engines.vllm.plugin.RequirePlugin"
WORKER = "mediator_hf.serving.engines.vllm.worker.entry.DeltaWorker"
# Every distinct blend in a batch is one of vLLM's "LoRAs", though it takes no weights of its own.
ROUTES_A_BATCH = 32


def module_kind(name: str) -> str:
    """Return what a parameter's module has in common with those of the other layers."""
    return re.sub(r"\.\d+(?=\.|$)", ".*", name.rpartition(".")[0])


class RoutedTensor(BaseModel):
    """A parameter of the centre to which a delta may be added.

    Attributes:
        stored_as: Its name in the files, which is another's if it is tied.
        layer: Its index on the layer axis of a route. It is -1 outside the decoder layers.
        transposed: It is stored as [inputs, outputs], as the weight of a Conv1D is.
    """

    stored_as: str
    shape: list[int]
    layer: int
    transposed: bool


class StoredExpert(BaseModel):
    """The `id` that names an expert's file, and the `bytes` of its deltas."""

    id: Annotated[str, Field(pattern="^[0-9a-f]{16}$")]
    bytes: int = Field(ge=0)


class Capacity(BaseModel):
    """What vLLM's workers make room for when they start. No later version may need more.

    Attributes:
        tensors: By its saved name, every parameter of each kind of module that has a delta.
        head: The name of the head, if it is among those modules.
        layers: The length of a route's layer axis.
        max_rank: The highest rank that a low-rank delta may have.
        max_route_experts: How many experts with deltas one route may blend.
    """

    tensors: dict[str, RoutedTensor]
    head: str | None
    layers: int = Field(ge=1)
    max_rank: int = Field(ge=1, le=2**16)
    max_route_experts: int = Field(ge=1, le=2**12)

    @property
    def kinds(self) -> list[str]:
        return sorted({*map(module_kind, self.tensors)})

    def lacks(self, needed: "Capacity") -> str | None:
        """Say what `needed` has beyond this capacity, or return None."""
        if names := [name for name in needed.tensors if name not in self.tensors]:
            return f"deltas on {module_kind(names[0])}"
        if needed.max_rank > self.max_rank:
            return f"a max_rank of {needed.max_rank}"
        if needed.max_route_experts > self.max_route_experts:
            return f"routes of {needed.max_route_experts} experts"
        return None


class VllmManifest(ManifestFile):
    """The contents of engine.json in an export for vLLM.

    Attributes:
        experts: By name, the experts that have deltas. The others are the centre itself.
        mixes: For each tuned topic, under `mix_adapter_name`, each expert's coefficient in every
            layer. The exported router has too few layers to hold them.
    """

    version: Literal[2] = 2
    engine: Literal["vllm"] = "vllm"
    capacity: Capacity
    experts: dict[str, StoredExpert]
    mixes: dict[str, dict[str, list[FiniteFloat]]]

    @model_validator(mode="after")
    def _check_layers(self) -> Self:
        for name, mix in self.mixes.items():
            if any(len(by_layer) != self.capacity.layers for by_layer in mix.values()):
                raise ValueError(f"{name} needs {self.capacity.layers} coefficients an expert")
        return self

    def required(self, folder: Path) -> list[Path]:
        # An expert's file that is missing fails only its own requests.
        return [folder / ROUTER, folder / CONFIG]


def vllm_options() -> dict[str, bool | int | str]:
    """Return the options under which vLLM applies the deltas, by the names of its flags."""
    return {"enable-lora": True, "max-loras": ROUTES_A_BATCH, "worker-cls": WORKER}
