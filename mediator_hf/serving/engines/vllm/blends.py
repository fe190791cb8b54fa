"""A vLLM request takes one adapter, so a blend becomes one: its experts' factors, side by side."""

import asyncio
import shutil
import tempfile
from collections import Counter, OrderedDict, defaultdict
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from mediator_hf.exporting.adapters import PREFIX, WEIGHTS_FILE, write_adapter
from mediator_hf.runtime.errors import OptionError

# vLLM hears of an abandoned request a little later, and stops if its adapter has gone by then.
RELEASE_SECONDS = 2.0


def _is_input_side(key: str) -> bool:
    """lora_A and lora_embedding_A have the rank first, and the other two have it last."""
    return key.removesuffix(".weight").endswith("_A")


def ranks_of(adapter: Path) -> Counter[str]:
    with safe_open(adapter / WEIGHTS_FILE, "pt") as file:
        keys = filter(_is_input_side, file.keys())
        shapes = {key: file.get_slice(key).get_shape() for key in keys}
    return Counter(
        {key.removeprefix(PREFIX).partition(".lora_")[0]: shapes[key][0] for key in shapes}
    )


def write_blend(weights: Mapping[Path, float], folder: Path) -> None:
    parts: dict[str, list[Tensor]] = defaultdict(list)
    for adapter, weight in weights.items():
        for key, factor in load_file(adapter / WEIGHTS_FILE).items():
            parts[key].append(factor if _is_input_side(key) else factor * weight)
    tensors = {key: torch.cat(own, 0 if _is_input_side(key) else 1) for key, own in parts.items()}
    write_adapter(folder, tensors, sum(map(ranks_of, weights), Counter()))


@dataclass
class Blend:
    folder: Path
    written: asyncio.Future[None]
    users: int = 0


class BlendStore:
    """Keeps up to `limit` blends on disk. While all are in use, a request for another waits."""

    def __init__(self, adapters: Mapping[str, Path], limit: int, max_rank: int) -> None:
        self.adapters, self.limit, self.max_rank = adapters, limit, max_rank
        self.ranks = {name: ranks_of(path) for name, path in adapters.items()}
        self.home = tempfile.TemporaryDirectory(prefix="mediator-blends-")
        self.blends: OrderedDict[str, Blend] = OrderedDict()
        self.admission, self.released = asyncio.Lock(), asyncio.Event()

    @asynccontextmanager
    async def adapter(self, route: Mapping[str, float]) -> AsyncIterator[tuple[str, Path] | None]:
        """A name and a folder that depend on the route alone, or None for the centre."""
        shares = {name: route[name] for name in self.adapters if name in route}
        if not shares or len(route) == 1:
            yield next(((name, self.adapters[name]) for name in shares), None)
            return
        rank = max(sum((self.ranks[name] for name in shares), Counter()).values())
        if rank > self.max_rank:
            raise OptionError(
                f"A blend of {', '.join(shares)} has rank {rank}, but vLLM's --max-lora-rank is "
                f"{self.max_rank}. Blend fewer experts."
            )
        name = ",".join(f"{expert}={weight:.6g}" for expert, weight in shares.items())
        blend = await self._take(name, shares)
        try:
            # Others may be waiting for it too.
            await asyncio.shield(blend.written)
            yield name, blend.folder
        finally:
            asyncio.get_running_loop().call_later(RELEASE_SECONDS, self._release, blend)

    async def _take(self, name: str, shares: dict[str, float]) -> Blend:
        if name not in self.blends:
            async with self.admission:
                while name not in self.blends and len(self.blends) >= self.limit:
                    await self._evict()
                if name not in self.blends:
                    self.blends[name] = self._start(name, shares)
        self.blends.move_to_end(name)
        self.blends[name].users += 1
        return self.blends[name]

    def _start(self, name: str, shares: dict[str, float]) -> Blend:
        folder = Path(self.home.name) / sha256(name.encode()).hexdigest()
        weights = {self.adapters[expert]: weight for expert, weight in shares.items()}
        blend = Blend(
            folder, asyncio.ensure_future(asyncio.to_thread(write_blend, weights, folder))
        )

        def finished(written: asyncio.Future[None]) -> None:
            # After a full disk, say, the next request tries again.
            if written.cancelled() or written.exception():
                self._delete(name)
            self.released.set()

        blend.written.add_done_callback(finished)
        return blend

    async def _evict(self) -> None:
        """Delete the idle blend that was used longest ago, or else wait for a change."""
        for name, blend in self.blends.items():
            if not blend.users and blend.written.done():
                return self._delete(name)
        self.released.clear()
        await self.released.wait()
        return None

    def _delete(self, name: str) -> None:
        if blend := self.blends.pop(name, None):
            shutil.rmtree(blend.folder, ignore_errors=True)

    def _release(self, blend: Blend) -> None:
        blend.users -= 1
        self.released.set()

    def close(self) -> None:
        self.home.cleanup()
