"""Define the layout of an export for an engine, and the file that describes one for llama.cpp."""

import json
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
    """Return the name under which an export holds a topic's mix. No expert's name has a dot."""
    return f"topic.{topic}"


class ManifestFile(BaseModel):
    """The contents of engine.json, which tells a launcher what an export holds."""

    version: int
    engine: str

    @classmethod
    def read(cls, folder: Path, engine: str) -> Self:
        """Read the manifest in `folder`, and check that the export is whole and for `engine`."""
        remedy = f"Run `mediator export MERGE --format {ENGINE_FORMATS[engine]} --out OUT`."
        try:
            fields = dict(json.loads((folder / MANIFEST_FILE).read_bytes()))
        except (OSError, RecursionError, TypeError, ValueError) as error:
            raise RepositoryError(f"{folder} has no readable {MANIFEST_FILE}. {remedy}") from error
        if fields.get("engine") != engine:
            raise RepositoryError(f"{folder} was exported for {fields.get('engine')}. {remedy}")
        if fields.get("version") != cls.model_fields["version"].default:
            raise RepositoryError(f"{folder} was exported by another release. {remedy}")
        try:
            manifest = cls.model_validate(fields)
        except ValidationError as error:
            fault = error.errors()[0]
            place = ": ".join(map(str, [folder / MANIFEST_FILE, *fault["loc"]]))
            raise RepositoryError(f"{place}: {fault['msg']}") from error
        if missing := [path for path in manifest.required(folder) if not path.exists()]:
            raise RepositoryError(f"{missing[0]} is missing. {remedy}")
        return manifest

    def required(self, folder: Path) -> list[Path]:
        """Return the paths without which the export in `folder` cannot be served."""
        raise NotImplementedError

    def write(self, folder: Path) -> None:
        (folder / MANIFEST_FILE).write_text(self.model_dump_json(indent=1), encoding="utf-8")


class Manifest(ManifestFile):
    """The contents of engine.json in an export for llama.cpp.

    Attributes:
        adapters: The experts and the mixes that have an adapter. The others are the centre itself.
        probes: The kinds of layer that the adapters change. For each there is a large adapter on
            that kind alone, which shows at start-up whether the engine applies it.
    """

    version: Literal[1] = 1
    engine: Literal["llama.cpp"]
    adapters: list[FileName]
    probes: list[FileName]

    def required(self, folder: Path) -> list[Path]:
        adapters = [self.adapter(folder, name) for name in self.adapters]
        probes = [self.probe(folder, kind) for kind in self.probes]
        return [*adapters, *probes, folder / ROUTER, folder / GGUF_MODEL]

    def adapter(self, folder: Path, expert: str) -> Path:
        """Return the path of an expert's adapter in the export `folder`."""
        return folder / ADAPTERS / f"{expert}.gguf"

    def probe(self, folder: Path, kind: str) -> Path:
        """Return the path of the probe for one kind of layer in the export `folder`."""
        return folder / PROBES / f"{kind}.gguf"
