"""Measure rows under a route, and keep each result, so that a stopped tuning resumes."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from mediator_hf.job.batches import PackedBatch, clipped
from mediator_hf.job.resume_cache import ResumeCache
from mediator_hf.progress import track
from mediator_hf.prompts import Sample
from mediator_hf.runtime.conversations import Prompt
from mediator_hf.runtime.preparation import Arguments, context_length, prepare_request
from mediator_hf.runtime.routers import batches_by_length, padded
from mediator_hf.runtime.routes import BASE_NAME, Route, mix_route
from mediator_hf.scoring.answers import is_right
from mediator_hf.scoring.likelihood import log_likelihood, predictions
from mediator_hf.scoring.tasks import digest

from .folding import FoldingModel
from .task import Row
from .writing import greedy_answers

Result = TypeVar("Result")
# This has a `lead` and `coefficients`, as an entry of the config's `mixes` does.
Mix = dict[str, Any]

# A token that a route rules out must not make a whole task's loss infinite.
WORST_LOSS = 100.0
PADDING_TOKENS = 48
# A backward pass holds every layer's activations, so it reads no more of a row than this.
GRADIENT_ROW_TOKENS = 384
# Rows whose prompts and responses have this many tokens are answered at once.
WRITING_TOKENS = 5000
ROUTED_AT_ONCE = 64
# Probabilities in float32 are large, so they are worked out for this many positions at a time.
SCORED_AT_ONCE = 32


class Posed(NamedTuple):
    """A row as the lead expert of a route reads it. Its response ends with an end token."""

    sample: Sample
    end_tokens: list[int]


class Fit(NamedTuple):
    """A response's summed loss. It `is_verbatim` if greedy decoding would write just that."""

    nats: float
    tokens: int
    is_verbatim: bool


def writing_batches(rows: Sequence[Row]) -> list[list[int]]:
    """Return the rows' indices in even groups, of prompts that are alike in length."""
    order = sorted(range(len(rows)), key=lambda index: len(rows[index].sample.prompt))
    count = -(-sum(row.tokens for row in rows) // WRITING_TOKENS)
    size = -(-len(rows) // max(1, count))
    return [order[start : start + size] for start in range(0, len(rows), max(1, size))]


class Measurer:
    """Runs a model for tuning. A `route` has one row for all the rows, or one for each.

    Results are kept in `cache`, under names that start with `key`.
    """

    def __init__(self, folding: FoldingModel, cache: ResumeCache, key: str) -> None:
        self.folding, self.model, self.cache, self.key = folding, folding.model, cache, key
        self.config, self.tokenizer = self.model.config, self.model.conversation_reader().tokenizer

    def _kept(self, work: Callable[[], Result], rows: Sequence[Row], *facts: object) -> Result:
        name = digest(self.key, [[row.item.content, row.metric] for row in rows], facts)
        return self.cache.get_or_compute(f"tuning-{name}", work)

    def routes(self, rows: Sequence[Row]) -> Route:
        """Return the routes that the router gives the rows, with its reasons if it has any."""
        self.folding.unfold()
        prompts = [Prompt(row.sample.prompt) for row in rows]
        starts = range(0, len(rows), ROUTED_AT_ONCE)
        parts = [self.model.route_prompts(prompts[n:][:ROUTED_AT_ONCE]) for n in starts]
        reasons = tuple(reason for part in parts for reason in part.reasons)
        return replace(Route.joined(parts), reasons=reasons)

    def fits(self, route: Route, rows: Sequence[Row]) -> list[Fit]:
        """Return how well the route predicts each row's response."""

        def work() -> list[Fit]:
            routes = _for_each(route, rows)
            return self._fits(routes, self._posed(routes, rows))

        return self._kept(work, rows, "fits", _identity(route))

    def loss(self, mix: Mix, rows: Sequence[Row]) -> float:
        """Return the mean loss of a token of the responses."""
        fits = self.fits(mix_route(mix, self.config), rows)
        return sum(fit.nats for fit in fits) / sum(fit.tokens for fit in fits)

    def gradient(self, mix: Mix, rows: Sequence[Row], experts: Sequence[str]) -> Tensor:
        """Return the gradient of `loss` by a mix's coefficients, as [layers + 1, experts]."""
        names = self.config.expert_names
        columns = [names.index(name) for name in experts]
        base = [names.index(BASE_NAME)] if BASE_NAME in names else []

        def work() -> Tensor:
            route = _for_each(mix_route(mix, self.config), rows)
            posed = self._posed(route, rows)
            samples = [clipped(row.sample, GRADIENT_ROW_TOKENS) for row in posed]
            left = self.folding.follow(route).select([0])
            total = self.folding.gradient(
                lambda: self._token_losses(left, samples, posed[0].end_tokens)[0].mean(),
                columns + base,
            )
            # What a coefficient gains, the base's delta loses.
            return (total[:, columns] - total[:, base].sum(1, keepdim=True)).nan_to_num(0, 0, 0)

        return self._kept(work, rows, "gradient", mix, experts)

    def marks(
        self, route: Route, rows: Sequence[Row], verbatim: set[str], most_tokens: int
    ) -> dict[str, bool]:
        """Return, by key, whether the route answers each row rightly.

        The rows with a key in `verbatim` are known to get their own response.
        """
        routes, marks = _for_each(route, rows), {}
        chosen, written = [], []
        for index, row in enumerate(rows):
            if row.item.choices:
                chosen.append(index)
            elif row.key in verbatim and len(row.sample.response) <= most_tokens:
                marks[row.key] = is_right(row.item, row.item.response)
            else:
                written.append(index)
        steps: list[tuple[Callable[..., list[bool]], list[int]]] = [
            (marker, [group[index] for index in batch])
            for marker, group in ((self._chooses_rightly, chosen), (self._writes_rightly, written))
            for batch in writing_batches([rows[index] for index in group])
        ]
        for marker, batch in track(steps):
            some, theirs = [rows[index] for index in batch], routes.select(batch)
            work = partial(marker, theirs, some, most_tokens)
            found = self._kept(work, some, "marks", _identity(theirs), most_tokens)
            marks |= zip((row.key for row in some), found, strict=True)
        return marks

    def _chooses_rightly(self, routes: Route, rows: Sequence[Row], _: int) -> list[bool]:
        left, marks = self.folding.follow(routes), []
        for index, (row, posed) in enumerate(zip(rows, self._posed(routes, rows), strict=True)):
            prompt, texts = posed.sample.prompt, row.item.choices
            choices = [self._reply(row, prompt, text) for text in texts]
            # The last token is only ever predicted.
            along = predictions(self.model, prompt, [c[:-1] for c in choices], left.select([index]))
            totals = dict(zip(texts, map(log_likelihood, along, choices), strict=True))
            marks.append(max(totals, key=totals.__getitem__).strip() == row.item.response.strip())
        return marks

    def _writes_rightly(self, routes: Route, rows: Sequence[Row], most_tokens: int) -> list[bool]:
        posed, items = self._posed(routes, rows), [row.item for row in rows]
        prompts = [row.sample.prompt for row in posed]
        ends = list(dict.fromkeys(token for row in posed for token in row.end_tokens))
        most_tokens = min(most_tokens, context_length(self.config) - max(map(len, prompts)))
        left = self.folding.follow(routes)
        answers = greedy_answers(self.model, left, items, prompts, ends, most_tokens)
        return [is_right(item, answer) for item, answer in zip(items, answers, strict=True)]

    def _posed(self, routes: Route, rows: Sequence[Row]) -> list[Posed]:
        """Prepare each row as generate() would."""
        arguments, context = (
            Arguments({}, self.model.generation_config),
            context_length(self.config),
        )
        posed = []
        for index, row in enumerate(rows):
            asked, room = Prompt(row.sample.prompt), context - row.longest_reply
            request = prepare_request(self.model, routes.select([index]), arguments, asked, room)
            prompt, ends = request.prompt or [], request.end_tokens
            response = self._reply(row, prompt, row.item.response)
            response = response if {*response[-1:]} & {*ends} else response + ends[:1]
            posed.append(Posed(Sample(prompt, response), ends))
        return posed

    def _reply(self, row: Row, prompt: list[int], text: str) -> list[int]:
        """Return the ids of a response or a choice. A message takes the space that a form needs."""
        messages = row.item.example.messages
        if messages and "tool_calls" in (row.item.example.exchange()[1] or {}):
            return row.sample.response
        if messages and text.strip():
            is_spaced = self.tokenizer.decode(prompt[-2:])[-1:].isspace()
            text = text.lstrip() if is_spaced else f" {text.lstrip()}"
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)

    @torch.no_grad()
    def _fits(self, routes: Route, posed: Sequence[Posed]) -> list[Fit]:
        left, fits = self.folding.follow(routes), {}
        for batch in track(list(_batches(left, posed))):
            samples = [posed[index].sample for index in batch]
            losses, hits = self._token_losses(
                left.select(batch[:1]), samples, posed[batch[0]].end_tokens
            )
            lengths = [len(sample.response) for sample in samples]
            for index, nats, hit in zip(
                batch, losses.split(lengths), hits.split(lengths), strict=True
            ):
                fits[index] = Fit(float(nats.sum()), len(nats), bool(hit.all()))
        return [fits[index] for index in range(len(posed))]

    def _token_losses(
        self, route: Route, samples: Sequence[Sample], end_tokens: list[int]
    ) -> tuple[Tensor, Tensor]:
        """Return the loss of each token of the responses, and whether it was the likeliest."""
        device = self.model.device
        ids, is_real = (
            each.to(device) for each in padded([s.prompt + s.response for s in samples])
        )
        positions = torch.arange(ids.shape[1], device=device).expand(len(ids), -1)
        scored = is_real & (positions >= ids.new_tensor([[len(s.prompt)] for s in samples]))
        batch = PackedBatch(ids[:, :-1], positions[:, :-1], scored[:, 1:])
        with self.model.running(self.model.route_context(route)):
            logits = batch.logits(self.model.backbone)
        pieces = zip(logits.split(SCORED_AT_ONCE), ids[scored].split(SCORED_AT_ONCE), strict=True)
        losses, hits = zip(*(_scored(*piece, end_tokens) for piece in pieces), strict=True)
        return torch.cat(losses), torch.cat(hits)


def _scored(logits: Tensor, wanted: Tensor, end_tokens: list[int]) -> tuple[Tensor, Tensor]:
    """Return the loss of each `wanted` token, and whether it was the likeliest."""
    predicted = logits.float().log_softmax(-1)
    likeliest, ends = predicted.argmax(1), wanted.new_tensor(end_tokens)
    losses, hits = -predicted.gather(1, wanted[:, None])[:, 0], likeliest == wanted
    if len(end_tokens) > 1:
        # Any of them ends an answer.
        is_end = torch.isin(wanted, ends)
        losses = torch.where(is_end, -predicted[:, ends].logsumexp(1), losses)
        hits |= is_end & torch.isin(likeliest, ends)
    return losses.nan_to_num(WORST_LOSS).clamp(max=WORST_LOSS), hits


def _for_each(route: Route, rows: Sequence[Row]) -> Route:
    return route.repeated(len(rows) // len(route))


def _identity(route: Route) -> object:
    return [route.key(row) for row in range(len(route))]


def _batches(routes: Route, posed: Sequence[Posed]) -> Iterator[list[int]]:
    """Yield the indices of rows that share a route and are alike in length."""
    by_route: dict[Hashable, list[int]] = defaultdict(list)
    for index in range(len(posed)):
        by_route[routes.key(index)].append(index)
    for group in by_route.values():
        tokens = [posed[index].sample.prompt + posed[index].sample.response for index in group]
        for batch in batches_by_length(tokens, PADDING_TOKENS):
            yield [group[index] for index in batch]
