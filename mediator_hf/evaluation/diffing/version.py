"""Route and answer prompts with one version of a merge, which is in memory only while it works."""

import filecmp
import gc
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

from mediator_hf.evaluation.route_scores import reachable_fallback, with_router
from mediator_hf.options import BASE_NAME
from mediator_hf.prompts.labelled import LabelledExample, spelling_key
from mediator_hf.repository.model import MediatorForCausalLM
from mediator_hf.repository.reader import as_repository_error
from mediator_hf.routing.reasons import reason_for
from mediator_hf.runtime.conversations import Prompt
from mediator_hf.runtime.errors import DataError
from mediator_hf.runtime.files import ROUTER_SHARD
from mediator_hf.runtime.preparation import Arguments, Request, context_length, prepare_request
from mediator_hf.runtime.routes import Route
from mediator_hf.scoring.tasks import digest

from .changes import ModelChanges, Outcome
from .options import DiffOptions

# Only so many prompts are held as tokens at a time.
CHUNK_ROWS = 128
GREEDY = {"do_sample": False, "num_return_sequences": 1}
# These entries of a config or of generation settings have no effect on a greedy answer, apart from
# the end tokens, of which each request has its own.
IDLE = {"transformers_version", "_name_or_path", "_from_model_config", "eos_token_id"}
IDLE |= {"do_sample", "temperature", "top_k", "top_p", "min_p"}


class Decision(NamedTuple):
    """A route, with a `digest` of all that decides its answer apart from the centre."""

    outcome: Outcome
    digest: str


class Prepared(NamedTuple):
    """A prompt as it was sent, its route of one row, and what that makes of it."""

    prompt: Prompt
    route: Route
    request: Request


class Version:
    """One of the two merges. Opening it reads no weights."""

    def __init__(self, location: str | Path, options: DiffOptions, device: torch.device) -> None:
        self.merged, self.options, self.device = with_router(location), options, device
        self.config, self.tokenizer = self.merged.config(), self.merged.tokenizer()
        self.model: Any = None

    def prompt(self, row: LabelledExample) -> Prompt:
        """Return a row's tokens, or raise an error if this version cannot take the row."""
        try:
            prompt = row.prompt(
                self.tokenizer, self.config.text_config.get_text_config().vocab_size
            )
        except DataError as error:
            raise DataError(f"{error} (in {self.merged.name})") from error
        context = context_length(self.config)
        if len(prompt.ids) >= context and not self.options.routes_only:
            raise DataError(
                f"{row.place}: the prompt has {len(prompt.ids):,} tokens, which leaves no room for "
                f"an answer among the {context:,} of {self.merged.name}. Remove the row, or pass "
                "--routes-only"
            )
        return prompt

    def is_right(self, label: str | None, topic: str) -> bool | None:
        """Return whether a topic is the one that a label asks for, or None without a label."""
        if label is None:
            return None
        if label == BASE_NAME:
            return topic == reachable_fallback(self.config)
        return spelling_key(label) == spelling_key(topic)

    def fetch(self) -> None:
        """Download the weights if they are on the Hub, and refuse a version that lacks some."""
        with as_repository_error():
            self.merged.source.fetch_weights()

    @contextmanager
    def loaded(self) -> Iterator[None]:
        """Hold the model, which `decisions` and `answers` need."""
        folder, dtype = self.merged.source.folder, self.options.dtype
        self.model = MediatorForCausalLM.from_pretrained(
            folder, dtype=dtype, device_map=self.device
        )
        # The experts of an earlier format get their ids as they load.
        self.config.experts = self.model.config.experts
        try:
            yield
        finally:
            self.model = None
            # The model's hooks form cycles, which would keep it beside the other version.
            gc.collect()

    def decisions(self, rows: Sequence[LabelledExample]) -> list[Decision]:
        """Route the rows."""
        saved = self.model.generation_config.to_diff_dict()
        return [
            Decision(self._outcome(prepared), self._digest(prepared, saved))
            for chunk in self._chunks(rows, "Routing")
            for prepared in chunk
        ]

    def answers(self, rows: Sequence[LabelledExample]) -> list[str]:
        """Return each row's greedy answer, in its lead expert's form and with its settings."""
        answers: list[str] = []
        for chunk in self._chunks(rows, "Answering"):
            written: dict[int, str] = {}
            for length, batch in self._batches(chunk):
                texts = self._write([chunk[index] for index in batch], length)
                written |= zip(batch, texts, strict=True)
            answers += [written[index] for index in range(len(chunk))]
        return answers

    def _chunks(self, rows: Sequence[LabelledExample], verb: str) -> Iterator[list[Prepared]]:
        arguments, title = Arguments({}, self.model.generation_config), f"{verb} {self.merged.name}"
        with tqdm(desc=title, total=len(rows), leave=False, disable=None) as progress:
            for start in range(0, len(rows), CHUNK_ROWS):
                prompts = [self.prompt(row) for row in rows[start : start + CHUNK_ROWS]]
                routes = self.model.route_prompts(prompts)
                pairs = [(prompt, routes.select([row])) for row, prompt in enumerate(prompts)]
                yield [
                    Prepared(prompt, route, prepare_request(self.model, route, arguments, prompt))
                    for prompt, route in pairs
                ]
                progress.update(len(prompts))

    def _outcome(self, prepared: Prepared) -> Outcome:
        prompt, route, _ = prepared
        assert route.confidences is not None, "a router always gives them"
        reason = reason_for(self.model, route, prompt.ids, self.tokenizer)
        weights = zip(route.names, route.weights[0].tolist(), strict=True)
        used = sorted((pair for pair in weights if pair[1]), key=lambda pair: -pair[1])
        return Outcome(
            reason.leader, route.leaders[0], dict(used), route.confidences[0], reason.read
        )

    def _digest(self, prepared: Prepared, saved: dict[str, Any]) -> str:
        """Hash the deltas and their coefficients, the prompt in its form, and the settings."""
        _, route, request = prepared
        columns = route.coefficients[0].reshape(-1, len(route.names)).T
        used = columns.any(1).nonzero().flatten().tolist()
        experts = self.config.experts
        deltas = [(experts[at].id, experts[at].deltas, columns[at].tolist()) for at in used]
        settings = _without_idle(saved | request.settings)
        return digest(deltas, request.prompt, request.end_tokens, request.unknown_tokens, settings)

    def _batches(self, chunk: Sequence[Prepared]) -> Iterator[tuple[int, list[int]]]:
        """Yield the most new tokens of each batch, and the positions of its rows in the chunk.

        A batch has one lead expert, since some of an expert's settings hold for a whole batch.
        """
        lengths = [len(prepared.request.prompt or ()) for prepared in chunk]
        groups: dict[tuple[int, int], list[int]] = defaultdict(list)
        for index in sorted(range(len(chunk)), key=lengths.__getitem__):
            room = min(self.options.max_new_tokens, context_length(self.config) - lengths[index])
            groups[chunk[index].route.lead_experts[0], room].append(index)
        for (_, room), group in groups.items():
            for start in range(0, len(group), self.options.batch_size):
                yield room, group[start : start + self.options.batch_size]

    def _write(self, batch: Sequence[Prepared], length: int) -> list[str]:
        rows = [torch.tensor(prepared.request.prompt, device=self.device) for prepared in batch]
        ids = pad_sequence(rows, batch_first=True, padding_value=-1, padding_side="left")
        # The prompts have their forms already. generate() would read them again from their tokens,
        # and not by their messages' roles as the server does.
        config = self.model.config
        reformats, config.reformat_prompts = config.reformat_prompts, False
        try:
            written = self.model.generate(
                ids.clamp(min=0),
                attention_mask=(ids >= 0).long(),
                route=Route.joined([prepared.route for prepared in batch]),
                max_new_tokens=length,
                pad_token_id=0,
                **GREEDY,
            )
        finally:
            config.reformat_prompts = reformats
        texts = []
        for prepared, tokens in zip(batch, written[:, ids.shape[1] :].tolist(), strict=True):
            ends = (at for at, token in enumerate(tokens) if token in prepared.request.end_tokens)
            texts.append(
                self.tokenizer.decode(tokens[: next(ends, None)], skip_special_tokens=True)
            )
        return texts


def _without_idle(settings: dict[str, Any]) -> list[tuple[str, Any]]:
    return sorted(
        (k, value) for k, value in settings.items() if k not in IDLE and value is not None
    )


def _same_files(old: Version, new: Version, names: Sequence[str]) -> bool:
    folders = old.merged.source.folder, new.merged.source.folder
    return filecmp.cmpfiles(*folders, names, shallow=False)[0] == list(names)


def _centre(version: Version) -> list[object]:
    """Return all that makes the centre what it is, apart from the bytes of its files."""
    config = version.config
    return [
        version.merged.source.centre_files(),
        _without_idle(config.text_config.to_dict()),
        list(config.tensor_names),
        [config.dtype, getattr(config, "quantization_config", None)],
        version.tokenizer.get_vocab(),
    ]


def _routing(version: Version) -> list[object]:
    names = ("router", "fallback", "fallback_blend", "top_k", "temperature")
    return [getattr(version.config, name) for name in names]


def model_changes(old: Version, new: Version) -> ModelChanges:
    """Compare how two versions are built. Both must have been loaded once."""
    before, after = ({e.name: asdict(e) for e in side.config.experts} for side in (old, new))
    mixes = old.config.mixes, new.config.mixes
    router_files = [ROUTER_SHARD] if old.merged.has(ROUTER_SHARD) else []
    centre_files = old.merged.source.centre_files()
    return ModelChanges(
        added=[name for name in after if name not in before],
        removed=[name for name in before if name not in after],
        replaced=[name for name in after if before.get(name, after[name]) != after[name]],
        mixes=[name for name in mixes[0] | mixes[1] if mixes[0].get(name) != mixes[1].get(name)],
        router=_routing(old) != _routing(new) or not _same_files(old, new, router_files),
        centre=_centre(old) != _centre(new) or not _same_files(old, new, centre_files),
    )
