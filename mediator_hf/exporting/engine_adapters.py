"""Turn every expert's deltas into an adapter within the limits of llama.cpp."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from mediator_hf.compression.planning.targets import TARGETS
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
    """The adapters of one merge for llama.cpp, and what each of them loses.

    No matrix gets more than `rank`. Without it, each gets what it needs.
    """

    def __init__(self, model: MediatorForCausalLM, tokenizer: Any, rank: int | None) -> None:
        self.model, self.tokenizer = model, tokenizer
        names, start = model.config.expert_names, tokenizer.encode("\n")
        self.experts = {name: RoutedExpert(model, n, start) for n, name in enumerate(names)}
        limits = AdapterLimits(TARGETS["llama.cpp"].adaptable(model.backbone), rank)
        self.adapters = {
            name: expert.adapter(rank, limits) for name, expert in self.experts.items()
        }
        self.mixes = mix_adapters(model, self.adapters)
        self.losses = {
            name: self.experts[name].report(adapter, 0) for name, adapter in self.adapters.items()
        }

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
                "merge --target llama.cpp` plans deltas that llama.cpp runs exactly."
            )
        return report
