"""Shares a merge between the processes of torchrun or accelerate launch. Alone, it does nothing."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from tqdm import tqdm

from mediator_hf.devices import usable_device
from mediator_hf.runtime.errors import MediatorError

Item = TypeVar("Item")
Result = TypeVar("Result")

# Idle processes wait while another calibrates a whole expert.
PATIENCE = timedelta(days=2)


@dataclass(frozen=True)
class Distributed:
    """Only small results travel between processes. Tensors go through the shared output folder."""

    rank: int = 0
    size: int = 1

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def map(
        self, work: Callable[[Item], Result], items: Sequence[Item], title: str | None = None
    ) -> list[Result]:
        """Deal out the items. Every process gets all results in order, or the same error."""
        own = tqdm(
            items[self.rank :: self.size], title, disable=not (title and self.is_main_process)
        )
        if self.size == 1:
            return [work(item) for item in own]
        outcome: list[Result] | MediatorError
        try:
            outcome = [work(item) for item in own]
        except MediatorError as error:
            outcome = error
        outcomes: list[Any] = [None] * self.size
        dist.all_gather_object(outcomes, outcome)
        for gathered in outcomes:
            if isinstance(gathered, MediatorError):
                raise gathered
        return [outcomes[index % self.size][index // self.size] for index in range(len(items))]

    def on_main_process(self, work: Callable[[], Result]) -> Result:
        """The main process works, and everyone gets its result."""
        return self.map(lambda _: work(), [None])[0]

    def device(self, name: str) -> torch.device:
        """`cuda` without a number means this process's own card."""
        if self.size > 1 and name != "cpu" and ":" not in name:
            name = f"{name}:{os.environ.get('LOCAL_RANK', 0)}"
        return usable_device(name)


@contextmanager
def process_group() -> Iterator[Distributed]:
    # A group that exists already belongs to the caller's program, which may merge in one process.
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or dist.is_initialized():
        yield Distributed()
        return
    dist.init_process_group("gloo", timeout=PATIENCE)
    try:
        yield Distributed(dist.get_rank(), dist.get_world_size())
    finally:
        dist.destroy_process_group()
