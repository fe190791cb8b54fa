"""Share a merge between the processes of torchrun or accelerate launch."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from mediator_hf.devices import BEST, CPU, best_device, free_memory, usable_device
from mediator_hf.progress import track
from mediator_hf.runtime.errors import MediatorError, OptionError

Item = TypeVar("Item")
Result = TypeVar("Result")

# Idle processes wait while another calibrates a whole expert.
PATIENCE = timedelta(days=2)


@dataclass(frozen=True)
class Distributed:
    """One of the `size` processes that share a merge. With a single process, calls run in place.

    Only small results travel between processes. Tensors go through the shared output folder.
    """

    rank: int = 0
    size: int = 1

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    def map(
        self,
        work: Callable[[Item], Result],
        items: Sequence[Item],
        title: str | None = None,
        costs: Sequence[float] | None = None,
    ) -> list[Result]:
        """Deal out the items. Every process gets all results in order, or the same error."""
        dealt = slice(self.rank, None, self.size)
        mine = track(items[dealt], title, costs and costs[dealt]) if title else items[dealt]
        if self.size == 1:
            return [work(item) for item in mine]
        outcome: list[Result] | MediatorError
        try:
            outcome = [work(item) for item in mine]
        except MediatorError as error:
            outcome = error
        outcomes: list[Any] = [None] * self.size
        dist.all_gather_object(outcomes, outcome)
        for gathered in outcomes:
            if isinstance(gathered, MediatorError):
                raise gathered
        return [outcomes[index % self.size][index // self.size] for index in range(len(items))]

    def on_main_process(self, work: Callable[[], Result]) -> Result:
        """Run `work` on the main process, and return its result on every process."""
        return self.map(lambda _: work(), [None])[0]

    def device(self, name: str, needed_bytes: int = 0) -> torch.device:
        """Return the device called `name`, where `cuda` without a number is this process's card.

        The best device is passed over for the CPU if any process would lack memory on it.
        """
        if name == BEST:
            return self._best_device(needed_bytes)
        if self.size > 1 and name != "cpu" and ":" not in name:
            name = f"{name}:{os.environ.get('LOCAL_RANK', 0)}"
        return usable_device(name)

    def _best_device(self, needed_bytes: int) -> torch.device:
        device, sharing = best_device(), 1
        if self.size > 1 and device != CPU:
            cards = torch.accelerator.device_count()
            device = torch.device(device.type, int(os.environ.get("LOCAL_RANK", 0)) % cards)
            sharing = -(-int(os.environ.get("LOCAL_WORLD_SIZE", 1)) // cards)
        try:
            fits = free_memory(usable_device(str(device))) >= sharing * needed_bytes
        except OptionError:
            fits = False
        return device if all(self.map(lambda _: fits, range(self.size))) else CPU


ONE_PROCESS = Distributed()


@contextmanager
def process_group() -> Iterator[Distributed]:
    """Join the other processes of a distributed launch, if there are any."""
    # A group that exists already belongs to the caller's program, which may merge in one process.
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or dist.is_initialized():
        yield ONE_PROCESS
        return
    dist.init_process_group("gloo", timeout=PATIENCE)
    try:
        yield Distributed(dist.get_rank(), dist.get_world_size())
    finally:
        dist.destroy_process_group()
