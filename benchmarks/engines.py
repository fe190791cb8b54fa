"""Measure the fidelity that engines cost: python benchmarks/engines.py DATA EXPERTS WORK PART...

`light` scores a merge for each target, and `mixed` one for vLLM. `rounding` measures what vLLM's
rounded blends lose. No engine is needed. WORK is as in fidelity.py.
"""

import json
import statistics
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from fidelity import Bench, run_parts

from mediator_hf import MediatorForCausalLM
from mediator_hf.compression.planning.targets import TARGETS
from mediator_hf.job.fidelity import divergence
from mediator_hf.runtime.routes import Route
from mediator_hf.serving.engines.vllm.rounding import rounded_route

TASKS = ("math", "code", "qa", "gsmplus", "humaneval", "mmlu", "winogrande")
ROUTED_ROWS, SCORED_ROWS, SCORED_TOKENS = 100, 8, 32
STEPS = (1, 2, 4, 10)


class EngineBench(Bench):
    def targets(self, pool: str, targets: Iterable[str]) -> list[dict[str, Any]]:
        folders = [self.variant(target, pool, target=target) for target in targets]
        return [self.scored(path, pool, forced=None) for path in [*folders, self.headline(pool)]]

    def light(self) -> list[dict[str, Any]]:
        return self.targets("light", TARGETS)

    def mixed(self) -> list[dict[str, Any]]:
        return self.targets("mixed", ["vllm"])

    @torch.no_grad()
    def rounding(self) -> list[dict[str, Any]]:
        """Score the first blended prompts of each test file, on the exact blend's answers."""
        folder = self.variant("vllm", "light", target="vllm")
        model = MediatorForCausalLM.from_pretrained(folder, dtype=torch.float32)
        tokenizer, blend = model.reader.tokenizer, model.config.fallback_blend
        routes, changed = [], 0
        losses: dict[Any, list[float]] = defaultdict(list)
        for task in TASKS:
            lines = (self.data / f"{task}.test.jsonl").read_bytes().splitlines()[:ROUTED_ROWS]
            scored = 0
            for line in lines:
                ids = torch.tensor([tokenizer.encode(json.loads(line)["prompt"])])
                routes.append(route := model.route(ids))
                if rounded_route(route, blend, STEPS[-1]).distance(route) < 1e-5:
                    continue
                changed, scored = changed + 1, scored + 1
                if scored <= SCORED_ROWS:
                    rivals = {steps: rounded_route(route, blend, steps) for steps in STEPS}
                    for key, loss in _losses(model, ids, route, rivals | {"base": "base"}).items():
                        losses[key].append(loss)
        print(f"Rounding changes {changed} of {len(routes)}; {len(losses['base'])} were scored.")
        return [
            {
                "steps": steps,
                "distinct routes": len(
                    {_coefficients(rounded_route(route, blend, steps)) for route in routes}
                ),
                "KL a token": statistics.mean(losses[steps]),
                "worst prompt": max(losses[steps]),
                "points of fidelity": 100 * sum(losses[steps]) / sum(losses["base"]),
            }
            for steps in STEPS
        ]


def _coefficients(route: Route) -> tuple[float, ...]:
    return tuple(route.coefficients[0].tolist())


def _losses(model: Any, ids: torch.Tensor, route: Any, rivals: dict[Any, Any]) -> dict[Any, float]:
    """Return each rival route's KL a token from `route`, on the answer that `route` writes."""
    text = model.generate(ids, route=route, max_new_tokens=SCORED_TOKENS, do_sample=False)
    answer = text.shape[1] - ids.shape[1]

    def logits(taken: Any) -> torch.Tensor:
        return model(text[:, :-1], route=taken, logits_to_keep=answer).logits[0]

    exact = logits(route)
    return {key: divergence(exact, logits(rival)) / answer for key, rival in rivals.items()}


if __name__ == "__main__":
    run_parts(EngineBench, ["light", "mixed", "rounding"], __doc__)
