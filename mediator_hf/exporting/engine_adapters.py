"""Every expert's deltas as adapters within an engine's limits."""

from bisect import bisect_right
from dataclasses import replace
from typing import Any

from mediator_hf.compression.planning.targets import TARGETS, Blends, Ranks
from mediator_hf.runtime.errors import OptionError
from mediator_hf.runtime.modeling_mediator import MediatorForCausalLM

from .adapter_loss import RoutedExpert
from .adapters import Adapter, AdapterLimits
from .report import ExportReport


class EngineAdapters:
    """No matrix gets more than `rank`. Without it, each gets what it needs and can have."""

    def __init__(
        self, model: MediatorForCausalLM, engine: str, tokenizer: Any, rank: int | None
    ) -> None:
        self.model, self.engine, self.target = model, engine, TARGETS[engine]
        self.blends, names = Blends.of(model.config), model.config.expert_names
        self.tokenizer, start = tokenizer, tokenizer.encode("\n")
        self.experts = {name: RoutedExpert(model, n, start) for n, name in enumerate(names)}
        adaptable, slots = self.target.adaptable(model.backbone), self.target.slot_ranks
        limits = AdapterLimits(adaptable, min(filter(None, (rank, *slots[-1:])), default=None))
        self.adapters = {
            name: Adapter.of(model, own.expert, rank, limits) if rank else own.close_adapter(limits)
            for name, own in self.experts.items()
        }
        if slots and self.blend_rank() > slots[-1]:
            if not (rank := bisect_right(range(1, slots[-1]), slots[-1], key=self.blend_rank)):
                raise OptionError(f"a blend of this many experts is too wide for {engine}")
            for name, adapter in self.adapters.items():
                if adapter.rank > rank:
                    limits = AdapterLimits(adaptable, rank)
                    self.adapters[name] = Adapter.of(model, names.index(name), rank, limits)
        self.losses = {
            name: self.experts[name].report(adapter, 0) for name, adapter in self.adapters.items()
        }

    def blend_rank(self, max_rank: int | None = None) -> int:
        ranks: Ranks = {
            name: {owner: len(right[:max_rank]) for owner, (_, right) in own.factors.items()}
            for name, own in self.adapters.items()
        }
        return self.blends.rank(ranks)

    @property
    def changing(self) -> dict[str, Adapter]:
        """Those that differ from the centre."""
        return {name: adapter for name, adapter in self.adapters.items() if adapter.factors}

    def report(self, centre_bytes: int, adapter_bytes: dict[str, int]) -> ExportReport:
        reports = {
            name: replace(loss, bytes=adapter_bytes.get(name, 0))
            for name, loss in self.losses.items()
        }
        report = ExportReport("The centre", centre_bytes, reports)
        if lossy := [name for name, own in reports.items() if own.kl is not None]:
            report.notes.append(
                f"Warning: the adapters of {', '.join(lossy)} lose part of their deltas. `mediator "
                f"merge --target {self.engine}` plans deltas that {self.target.title} runs exactly."
            )
        return report
