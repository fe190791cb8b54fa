"""Keep Prometheus metrics, by the expert that led each answer."""

import collections
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from mediator_hf.runtime.expert_memory import ExpertMemory
from mediator_hf.runtime.paging import PagedExperts
from mediator_hf.serving.engines.engine import Generation

from .answer import Answer

SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
LOW_CONFIDENCE = 0.7
# Each label adds some 45 lines. Of more experts, only the first to lead so many answers get one.
MOST_LABELS, ANSWERS_FOR_A_LABEL = 32, 10
# No expert can have this name.
OTHERS = "(others)"


class MemoryCollector:
    """Reports the `memory` into which experts are paged, if there is one."""

    def __init__(self) -> None:
        self.memory: ExpertMemory | None = None

    def collect(self) -> Iterator[Metric]:
        if (memory := self.memory) is None:
            return
        gauges = {
            "expert_memory_bytes": ("What the experts in memory count for.", memory.nbytes),
            "expert_memory_limit_bytes": ("The most that they may.", memory.limit),
            "experts_loaded": ("Experts that are in memory or on their way.", len(memory.resident)),
            "requests_waiting_for_memory": ("Answers that wait for room.", len(memory.waiting)),
        }
        counters = {
            "expert_loads": ("Experts that were read from their files.", memory.loads),
            "expert_load_failures": ("Experts that could not be read.", memory.failures),
            "expert_drops": ("Experts that made room for another.", memory.drops),
        }
        for family, found in ((GaugeMetricFamily, gauges), (CounterMetricFamily, counters)):
            for name, (meaning, value) in found.items():
                yield family(f"mediator_{name}", meaning, value)


class Metrics:
    """The server's metrics, in a `registry` apart from the process's."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self._by_expert: list[Any] = []
        self._labels: set[str] = set()
        self._answers = collections.Counter[str]()
        self._memory = MemoryCollector()
        self.registry.register(self._memory)

        def metric(kind: Any, name: str, meaning: str, *labels: str, **options: Any) -> Any:
            return kind(f"mediator_{name}", meaning, labels, registry=self.registry, **options)

        def by_expert(kind: Any, name: str, meaning: str, **options: Any) -> Any:
            self._by_expert.append(metric(kind, name, meaning, "expert", **options))
            return self._by_expert[-1]

        self.requests = metric(Counter, "requests", "Answers ended.", "expert", "finish_reason")
        self.errors = metric(Counter, "errors", "Replies with an error status.", "status")
        self.version = metric(Gauge, "version_info", "The version being served.", "fingerprint")
        self.reloads = metric(Counter, "reloads", "Reloads that have ended.", "outcome")
        self.unlogged = metric(Counter, "route_log_failures", "Lines that could not be written.")
        self.routed = by_expert(Counter, "routed", "Prompts whose route the router chose.")
        self.fallbacks = by_expert(Counter, "fallbacks", "Those that were near no expert.")
        self.unsure = by_expert(
            Counter, "low_confidence", f"Those with a confidence below {LOW_CONFIDENCE}."
        )
        self.running = by_expert(Gauge, "requests_in_progress", "Answers under way.")
        self.weight = by_expert(Counter, "route_weight", "The sum of weights in all routes.")
        self.read = by_expert(Counter, "prompt_tokens", "Tokens of prompts.")
        self.written = by_expert(Counter, "generation_tokens", "Tokens of ended answers.")
        self.wait = by_expert(
            Histogram, "time_to_first_token_seconds", "Time to the first token.", buckets=SECONDS
        )
        self.duration = by_expert(
            Histogram, "request_duration_seconds", "Time to the last token.", buckets=SECONDS
        )

    def show_version(
        self, fingerprint: str, experts: list[str], paged: PagedExperts | None
    ) -> None:
        """Name the version that is now served, which has these experts, and may page them."""
        self.version.clear()
        self.version.labels(fingerprint).set(1)
        self._memory.memory = None if paged is None else paged.memory
        # An expert that has gone leaves its place to another.
        self._labels.intersection_update(experts)
        if len(experts) <= MOST_LABELS:
            self._labels.update(experts)
        # A series that starts at zero gives a rate from its first request on.
        for family, label in product(self._by_expert, {*map(self._label, experts)}):
            family.labels(label)

    def _label(self, expert: str) -> str:
        return expert if expert in self._labels else OTHERS

    def count_route(self, generation: Generation) -> None:
        """Count a prompt's route, if the router chose it."""
        route, expert = generation.route, self._label(generation.expert)
        if (confidences := route.confidences) is not None:
            self.routed.labels(expert).inc()
            self.fallbacks.labels(expert).inc(route.reasons[0].fell_back)
            self.unsure.labels(expert).inc(confidences[0] < LOW_CONFIDENCE)

    @contextmanager
    def track(self, answer: Answer, arrival: float) -> Iterator[None]:
        """Count an answer that is written during the block. `arrival` is a time.monotonic()."""
        generation, lead = answer.generation, answer.generation.expert
        self._answers[lead] += 1
        if self._answers[lead] >= ANSWERS_FOR_A_LABEL and len(self._labels) < MOST_LABELS:
            self._labels.add(lead)
        expert = self._label(lead)
        self.read.labels(expert).inc(len(generation.prompt))
        for name, weight in generation.weights.items():
            # A counter cannot fall, and a coefficient may be negative.
            self.weight.labels(self._label(name)).inc(abs(weight))
        try:
            with self.running.labels(expert).track_inprogress():
                yield
        except Exception:
            answer.finish_reason = "error"
            raise
        finally:
            self.requests.labels(expert, answer.finish_reason or "cancelled").inc()
            self.written.labels(expert).inc(answer.length)
            self.duration.labels(expert).observe(time.monotonic() - arrival)
            if answer.first_token_time is not None:
                self.wait.labels(expert).observe(answer.first_token_time - arrival)
