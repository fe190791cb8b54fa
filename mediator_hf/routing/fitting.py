"""Fitting any kind of router gives the same kind of result."""

from collections.abc import Callable
from dataclasses import dataclass, field

from torch import nn

from mediator_hf.checkpoints.model.streaming import Reader
from mediator_hf.notes import Note
from mediator_hf.repository.report.router_report import RouterReport
from mediator_hf.runtime.routers import Router


@dataclass
class FittedRouter:
    """A fitted router comes with its report, and with the config's settings that suit it.

    `stand_ins` are public prompts to calibrate on, for the experts that have none. `notice` is the
    licence notice of the router's encoder.
    """

    router: Router
    temperature: float
    report: RouterReport
    warnings: list[Note]
    fallback_blend: dict[str, float] | None = None
    stand_ins: dict[str, list[str]] = field(default_factory=dict)
    notes: list[Note] = field(default_factory=list)
    notice: str | None = None


# Such a function fits a router to the finished centre.
RouterFitter = Callable[[Reader], FittedRouter]


def router_bytes(router: nn.Module | None) -> int:
    return sum(buffer.nbytes for buffer in router.buffers()) if router else 0
