"""Keep Prometheus metrics, by the expert that led each answer."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from .answer import Answer

SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Metrics:
    """The server's metrics, in a `registry` apart from the process's."""

    def __init__(self, experts: list[str]) -> None:
        self.registry = CollectorRegistry()

        def metric(kind: Any, name: str, meaning: str, *labels: str, **options: Any) -> Any:
            return kind(f"mediator_{name}", meaning, labels, registry=self.registry, **options)

        def by_expert(kind: Any, name: str, meaning: str, **options: Any) -> Any:
            family = metric(kind, name, meaning, "expert", **options)
            # A series that starts at zero gives a rate from its first request on.
            for expert in experts:
                family.labels(expert)
            return family

        self.requests = metric(Counter, "requests", "Answers ended.", "expert", "finish_reason")
        self.errors = metric(Counter, "errors", "Replies with an error status.", "status")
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

    @contextmanager
    def track(self, answer: Answer, arrival: float) -> Iterator[None]:
        """Count an answer that is written during the block. `arrival` is a time.monotonic()."""
        generation, expert = answer.generation, answer.generation.expert
        self.read.labels(expert).inc(len(generation.prompt))
        for name, weight in generation.weights.items():
            # A counter cannot fall, and a coefficient may be negative.
            self.weight.labels(name).inc(abs(weight))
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
