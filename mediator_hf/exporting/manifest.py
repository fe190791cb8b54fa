"""Define the layout of an export for vLLM or llama.cpp, and the file that describes it."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, ValidationError

from mediator_hf.runtime.errors import RepositoryError

MANIFEST_FILE = "engine.json"
ADAPTERS, PROBES, ROUTER, GGUF_MODEL = "adapters", "probes", "router", "model.gguf"
# By engine, the format of `export` that it reads.
ENGINE_FORMATS = {"vllm": "vllm", "llama.cpp": "gguf"}
# A probe's factors are random signs times this, so its entries are as large as a model's weights.
PROBE_SCALE = 0.3

FileName = Annotated[str, Field(pattern=r"^\w[\w.-]*$")]


def mix_adapter_name(topic: str) -> str:
    """Return the name of the adapter that holds a topic's mix. No expert's name has a dot."""
    return f"topic.{topic}"


class Manifest(BaseModel):
    """The contents of engine.json, which tells a launcher what an export holds.

    Attributes:
        adapters: The experts and the mixes that have an adapter. The others are the centre itself.
        probes: The kinds of layer that the adapters change. For each there is a large adapter on
            that kind alone, which shows at start-up whether the engine applies it.
        max_lora_rank: The rank of the slot that vLLM needs for the router's widest blend.
        blend_steps: vLLM's blends are rounded to multiples of one over this.
        max_blends: How many of vLLM's blends are kept ready at a time.
    """

    version: Literal[1] = 1
    engine: Literal["vllm", "llama.cpp"]
    adapters: list[FileName]
    probes: list[FileName]
    max_lora_rank: int = Field(default=8, ge=1)
    blend_steps: int = Field(default=10, ge=1, le=1000)
    max_blends: int = Field(default=32, ge=1)

    @classmethod
    def read(cls, folder: Path, engine: str) -> Self:
        """Read the manifest in `folder`, and check that the export is whole and for `engine`."""
        remedy = f"Run `mediator export MERGE --format {ENGINE_FORMATS[engine]} --out OUT`."
        try:
            manifest = cls.model_validate_json((folder / MANIFEST_FILE).read_bytes())
        except OSError as error:
            raise RepositoryError(f"{folder} has no readable {MANIFEST_FILE}. {remedy}") from error
        except ValidationError as error:
            fault = error.errors()[0]
            place = ": ".join(map(str, [folder / MANIFEST_FILE, *fault["loc"]]))
            raise RepositoryError(f"{place}: {fault['msg']}") from error
        if manifest.engine != engine:
            raise RepositoryError(f"{folder} was exported for {manifest.engine}. {remedy}")
        wanted = [manifest.adapter(folder, name) for name in manifest.adapters]
        wanted += [manifest.probe(folder, kind) for kind in manifest.probes]
        wanted += [folder / ROUTER, folder / ("config.json" if engine == "vllm" else GGUF_MODEL)]
        if missing := [path for path in wanted if not path.exists()]:
            raise RepositoryError(f"{missing[0]} is missing. {remedy}")
        return manifest

    def write(self, folder: Path) -> None:
        fields = None if self.engine == "vllm" else {"version", "engine", "adapters", "probes"}
        text = self.model_dump_json(indent=1, include=fields)
        (folder / MANIFEST_FILE).write_text(text, encoding="utf-8")

    def adapter(self, folder: Path, expert: str) -> Path:
        """Return the path of an expert's adapter in the export `folder`."""
        return folder / ADAPTERS / self._file_name(expert)

    def probe(self, folder: Path, kind: str) -> Path:
        """Return the path of the probe for one kind of layer in the export `folder`."""
        return folder / PROBES / self._file_name(kind)

    def _file_name(self, name: str) -> str:
        return name if self.engine == "vllm" else f"{name}.gguf"

    def vllm_options(self) -> dict[str, int | list[str]]:
        """Return the LoRA options that vLLM needs, by the names of its flags.

        Naming the target modules saves the slots' memory for the others, and turns on adapters of
        the embedding.
        """
        if not self.adapters:
            return {}
        return {
            "max-lora-rank": self.max_lora_rank,
            "max-loras": min(4, len(self.adapters) + 1),
            "lora-target-modules": self.probes,
        }
