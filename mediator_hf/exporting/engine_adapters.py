"""Turn every expert's deltas into an adapter within the limits of vLLM or llama.cpp."""

from bisect import bisect_right
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from mediator_hf.compression.planning.targets import TARGETS, Blends, Ranks
from mediator_hf.runtime.errors import OptionError
from mediator_hf.runtime.modeling_mediator import MediatorForCausalLM
from mediator_hf.runtime.routes import topic_route

from .adapter_loss import RoutedExpert
from .adapters import Adapter, AdapterLimits
from .manifest import mix_adapter_name
from .report import ExportReport


def mix_adapters(model: MediatorForCausalLM, adapters: Mapping[str, Adapter]) -> dict[str, Adapter]:
    """Return an adapter for each tuned topic, since no other program scales one layer by layer."""
    config = model.config
    return {
        topic: Adapter.mixed(model, topic_route(topic, config), adapters)
        for topic in filter(config.is_tuned, config.mixes)
    }


def mixes_note(topics: Collection[str]) -> str:
    names = ", ".join(map(mix_adapter_name, topics))
    return f"Each tuned topic has an adapter too, which joins those of its experts: {names}."


class EngineAdapters:
    """The adapters of one merge for one engine, and what each of them loses.

    No matrix gets more than `rank`. Without it, each gets what it needs and the engine allows.
    """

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
            name: expert.adapter(rank, limits) for name, expert in self.experts.items()
        }
        if slots and self.blend_rank() > slots[-1]:
            self._cut_to_slot(slots[-1], limits)
        self.mixes = mix_adapters(model, self.adapters)
        for topic, mix in self.mixes.items():
            if slots and mix.rank > slots[-1]:
                raise OptionError(
                    f"the mix of {topic} has rank {mix.rank}, but {self.target.title} takes at "
                    f"most {slots[-1]}. Tune it again with a lower --max-experts, or export with a "
                    "lower --rank"
                )
        self.losses = {
            name: self.experts[name].report(adapter, 0) for name, adapter in self.adapters.items()
        }

    def _cut_to_slot(self, slot_rank: int, limits: AdapterLimits) -> None:
        """Cut the adapters to the highest rank at which the widest blend fits in a slot."""
        if not (rank := bisect_right(range(1, slot_rank), slot_rank, key=self.blend_rank)):
            raise OptionError(f"a blend of this many experts is too wide for {self.engine}")
        for name, adapter in self.adapters.items():
            if adapter.rank > rank:
                narrower = limits._replace(max_rank=rank)
                self.adapters[name] = self.experts[name].adapter(rank, narrower)

    def blend_rank(self, max_rank: int | None = None) -> int:
        """Return the rank of the router's widest blend, if each adapter were cut to `max_rank`."""
        ranks: Ranks = {
            name: {owner: len(right[:max_rank]) for owner, (_, right) in adapter.factors.items()}
            for name, adapter in self.adapters.items()
        }
        return self.blends.rank(ranks)

    @property
    def changing(self) -> dict[str, Adapter]:
        """The adapters of the experts and the mixes that differ from the centre, by name."""
        mixes = {mix_adapter_name(topic): adapter for topic, adapter in self.mixes.items()}
        return {
            name: adapter for name, adapter in (self.adapters | mixes).items() if adapter.factors
        }

    def report(self, centre_bytes: int, adapter_bytes: dict[str, int]) -> ExportReport:
        """Return the export's report, given the sizes of the files that were written."""
        reports = {
            name: replace(loss, bytes=adapter_bytes.get(name, 0))
            for name, loss in self.losses.items()
        }
        report = ExportReport("The centre", centre_bytes, reports)
        if self.mixes:
            report.notes.append(mixes_note(self.mixes))
        if lossy := [name for name, loss in reports.items() if loss.kl is not None]:
            report.notes.append(
                f"Warning: the adapters of {', '.join(lossy)} lose part of their deltas. `mediator "
                f"merge --target {self.engine}` plans deltas that {self.target.title} runs exactly."
            )
        return report
