"""Run lm-eval with `--model mediator`: python -m mediator_hf.evaluation.harness ..."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from os.path import commonprefix
from types import MappingProxyType
from typing import Any

import torch
from lm_eval.__main__ import cli_evaluate
from lm_eval.api.instance import Instance
from lm_eval.api.registry import register_model
from lm_eval.models.huggingface import HFLM
from tqdm import tqdm

import mediator_hf.baselines.registration
import mediator_hf.registration  # noqa: F401
from mediator_hf.scoring.likelihood import log_likelihood, predictions

# A request has its texts (unless it is a rolling window), and its context's and continuation's ids.
Request = tuple[tuple[str, str] | None, list[int], list[int]]
CONTINUATIONS_AT_ONCE = 8


def _shared_words(texts: list[str]) -> str:
    """Return the start that all texts share, without the letters that two choices begin with."""
    start = commonprefix(texts)
    return start.rpartition(" ")[0] or start


@register_model("mediator")
class MediatorLM(HFLM):
    """All the choices of a question are scored under one route, which has seen none of them."""

    # This maps a context and continuation to the start that one question's contexts share.
    _stems: Mapping[tuple[str, str] | None, str] = MappingProxyType({})

    def loglikelihood(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        """Find each question's stem, since a task such as WinoGrande puts choices into contexts."""
        questions = defaultdict(list)
        for request in requests:
            # An empty context asks how likely a choice is without its question.
            if request.doc_id is not None and request.args[0]:
                questions[request.task_name, request.doc_id].append(request.args)
        self._stems = {
            tuple(pair): _shared_words([context for context, _ in pairs])
            for pairs in questions.values()
            if len({context for context, _ in pairs}) > 1
            for pair in pairs
        }
        return super().loglikelihood(requests, disable_tqdm)

    def _loglikelihood_tokens(
        self, requests: list[Request], disable_tqdm: bool = False, override_bs: Any = None
    ) -> list[tuple[float, bool]]:
        by_context = defaultdict(list)
        for index, (texts, context, continuation) in enumerate(requests):
            room = max(1, self.max_length + 1 - len(continuation))
            by_context[tuple(context[-room:]), self._stems.get(texts)].append(index)
        results = {}
        hidden = disable_tqdm or self.rank != 0
        for (shared, stem), indices in tqdm(by_context.items(), disable=hidden):
            routed_on = shared if stem is None else self.tok_encode(stem)[-self.max_length :]
            rows = [requests[index][2] for index in indices]
            scored = self._scored(list(shared), list(routed_on) or [self.prefix_token_id], rows)
            for index, result in zip(indices, scored, strict=True):
                results[index] = result
                if requests[index][0] is not None:
                    self.cache_hook.add_partial("loglikelihood", requests[index][0], result)
        return [results[index] for index in range(len(requests))]

    def _scored(
        self, context: list[int], routed_on: list[int], rows: list[list[int]]
    ) -> Iterator[tuple[float, bool]]:
        """Yield each continuation's log-likelihood, and whether greedy decoding would write it."""
        routes = self.model.config.model_type == "mediator"
        route = self.model.route(torch.tensor([routed_on], device=self.device)) if routes else None
        for start in range(0, len(rows), CONTINUATIONS_AT_ONCE):
            batch = rows[start : start + CONTINUATIONS_AT_ONCE]
            # The last token is only ever predicted.
            predicted = predictions(self.model, context, [row[:-1] for row in batch], route)
            for along, row in zip(predicted, batch, strict=True):
                yield log_likelihood(along, row), along.argmax(-1).tolist() == row


if __name__ == "__main__":
    cli_evaluate()
