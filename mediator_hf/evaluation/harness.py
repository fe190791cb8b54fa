"""lm-evaluation-harness with `--model mediator`: python -m mediator_hf.evaluation.harness ..."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from lm_eval.__main__ import cli_evaluate
from lm_eval.api.registry import register_model
from lm_eval.models.huggingface import HFLM
from tqdm import tqdm

import mediator_hf.baselines.registration
import mediator_hf.registration  # noqa: F401

from .likelihood import log_likelihood, predictions

# The request's texts, which rolling windows lack, then the context's and the continuation's ids.
Request = tuple[tuple[str, str] | None, list[int], list[int]]
CONTINUATIONS_AT_ONCE = 8


@register_model("mediator")
class MediatorLM(HFLM):
    """The stock adapter runs context and answer in one call, which would show a router both."""

    def _loglikelihood_tokens(
        self, requests: list[Request], disable_tqdm: bool = False, override_bs: Any = None
    ) -> list[tuple[float, bool]]:
        by_context = defaultdict(list)
        for index, (_, context, continuation) in enumerate(requests):
            room = max(1, self.max_length + 1 - len(continuation))
            by_context[tuple(context[-room:])].append(index)
        results = {}
        for shared, indices in tqdm(by_context.items(), disable=disable_tqdm or self.rank != 0):
            scored = self._scored(list(shared), [requests[index][2] for index in indices])
            for index, result in zip(indices, scored, strict=True):
                results[index] = result
                if requests[index][0] is not None:
                    self.cache_hook.add_partial("loglikelihood", requests[index][0], result)
        return [results[index] for index in range(len(requests))]

    def _scored(self, context: list[int], rows: list[list[int]]) -> Iterator[tuple[float, bool]]:
        """Each continuation's log-likelihood, and whether greedy decoding would write it."""
        routes = self.model.config.model_type == "mediator"
        route = self.model.route(torch.tensor([context], device=self.device)) if routes else None
        for start in range(0, len(rows), CONTINUATIONS_AT_ONCE):
            batch = rows[start : start + CONTINUATIONS_AT_ONCE]
            # The last token is only ever predicted.
            predicted = predictions(self.model, context, [row[:-1] for row in batch], route)
            for own, row in zip(predicted, batch, strict=True):
                yield log_likelihood(own, row), own.argmax(-1).tolist() == row


if __name__ == "__main__":
    cli_evaluate()
