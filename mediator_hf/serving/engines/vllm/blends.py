"""Join a blend's adapters into one, with their factors side by side. vLLM takes one a request."""

import asyncio
import shutil
import tempfile
from collections import Counter, OrderedDict, defaultdict
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from hashlib import file_digest
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from mediator_hf.exporting.adapters import PREFIX, WEIGHTS_FILE, write_adapter
from mediator_hf.runtime.errors import OptionError
from mediator_hf.serving.engines.engine import weights_key

# vLLM hears of an abandoned request a little later, and stops if its adapter has gone by then.
RELEASE_SECONDS = 2.0


def _is_input_side(key: str) -> bool:
    """Return whether `key` is lora_A or lora_embedding_A, which have the rank as first axis."""
    return key.removesuffix(".weight").endswith("_A")


def ranks_of(adapter: Path) -> Counter[str]:
    """Return the rank of each module in the PEFT folder `adapter`."""
    with safe_open(adapter / WEIGHTS_FILE, "pt") as file:
        keys = filter(_is_input_side, file.keys())
        shapes = {key: file.get_slice(key).get_shape() for key in keys}
    return Counter(
        {key.removeprefix(PREFIX).partition(".lora_")[0]: shapes[key][0] for key in shapes}
    )


def content_hash(adapter: Path) -> str:
    """Return the hash of an adapter's weights.

    The expert's id would not do, since one expert can be exported at several ranks.
    """
    with (adapter / WEIGHTS_FILE).open("rb") as file:
        return file_digest(file, "sha256").hexdigest()


def write_blend(weights: Mapping[Path, float], folder: Path) -> None:
    """Write into `folder` the adapter that equals a weighted sum of those in other folders."""
    parts: dict[str, list[Tensor]] = defaultdict(list)
    for adapter, weight in weights.items():
        for key, factor in load_file(adapter / WEIGHTS_FILE).items():
            parts[key].append(factor if _is_input_side(key) else factor * weight)
    tensors = {key: torch.cat(parts[key], 0 if _is_input_side(key) else 1) for key in parts}
    write_adapter(folder, tensors, sum(map(ranks_of, weights), Counter()))


class KeyedAdapter(NamedTuple):
    """An adapter's folder, and the `key` by which vLLM knows it in its slots and prefix cache."""

    key: str
    folder: Path


@dataclass
class Blend:
    """A joined adapter's folder, the task that writes it, and the number of requests using it."""

    folder: Path
    written: asyncio.Future[None]
    users: int = 0


class BlendStore:
    """The experts' `adapters`, by name, and up to `limit` blends of them on disk.

    While all those blends are in use, a request for another waits. None may exceed `max_rank`.
    The adapters are copied, since vLLM may read one again after a newer export has taken its place.
    """

    def __init__(self, adapters: Mapping[str, Path], limit: int, max_rank: int) -> None:
        self.limit, self.max_rank = limit, max_rank
        self.home = tempfile.TemporaryDirectory(prefix="mediator-blends-")
        copies = Path(self.home.name, "adapters")
        self.adapters = {n: shutil.copytree(path, copies / n) for n, path in adapters.items()}
        self.ranks = {name: ranks_of(path) for name, path in self.adapters.items()}
        self.hashes = {name: content_hash(path) for name, path in self.adapters.items()}
        self.blends: OrderedDict[str, Blend] = OrderedDict()
        self.admission, self.released = asyncio.Lock(), asyncio.Event()

    @asynccontextmanager
    async def adapter(self, weights: Mapping[str, float]) -> AsyncIterator[KeyedAdapter | None]:
        """Yield the adapter for these experts' `weights`, or None if they leave the centre."""
        shares = {name: weights[name] for name in self.adapters if weights.get(name)}
        if not shares:
            yield None
            return
        key = weights_key((self.hashes[name], share) for name, share in shares.items()).hex()
        if list(shares.values()) == [1]:
            yield KeyedAdapter(key, self.adapters[next(iter(shares))])
            return
        rank = max(sum((self.ranks[name] for name in shares), Counter()).values())
        if rank > self.max_rank:
            raise OptionError(
                f"A blend of {', '.join(shares)} has rank {rank}, but vLLM's --max-lora-rank is "
                f"{self.max_rank}. Blend fewer experts."
            )
        blend = await self._take(key, shares)
        try:
            # Others may be waiting for it too.
            await asyncio.shield(blend.written)
            yield KeyedAdapter(key, blend.folder)
        finally:
            asyncio.get_running_loop().call_later(RELEASE_SECONDS, self._release, blend)

    async def _take(self, key: str, shares: dict[str, float]) -> Blend:
        """Count one more user of a blend, making room for it and starting it if it is new."""
        if key not in self.blends:
            async with self.admission:
                while key not in self.blends and len(self.blends) >= self.limit:
                    await self._evict()
                if key not in self.blends:
                    self.blends[key] = self._start(key, shares)
        self.blends.move_to_end(key)
        self.blends[key].users += 1
        return self.blends[key]

    def _start(self, key: str, shares: dict[str, float]) -> Blend:
        """Start to write a blend in a thread."""
        folder = Path(self.home.name) / key
        weights = {self.adapters[expert]: weight for expert, weight in shares.items()}
        writing = asyncio.ensure_future(asyncio.to_thread(write_blend, weights, folder))

        def finished(written: asyncio.Future[None]) -> None:
            # After a full disk, say, the next request tries again.
            if written.cancelled() or written.exception():
                self._delete(key)
            self.released.set()

        writing.add_done_callback(finished)
        return Blend(folder, writing)

    async def _evict(self) -> None:
        """Delete the idle blend that was used longest ago, or else wait for a change."""
        for key, blend in self.blends.items():
            if not blend.users and blend.written.done():
                self._delete(key)
                return
        self.released.clear()
        await self.released.wait()

    def _delete(self, key: str) -> None:
        if blend := self.blends.pop(key, None):
            shutil.rmtree(blend.folder, ignore_errors=True)

    def _release(self, blend: Blend) -> None:
        blend.users -= 1
        self.released.set()

    def close(self) -> None:
        self.home.cleanup()
