"""Prepare requests for an engine that runs an export, and has a sampler of its own."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mediator_hf.exporting.manifest import ROUTER
from mediator_hf.repository.reader import MergedRepository
from mediator_hf.runtime.loading import Load
from mediator_hf.runtime.preparation import Request
from mediator_hf.runtime.routes import Route

from .api.errors import RequestError, field_error
from .api.requests import Body
from .api.settings import BEAMS_ONLY, NEUTRAL, SAMPLING_ONLY, Settings
from .engines.engine import Generation
from .preparation import Prepared, Preparer
from .served_model import ServedModel
from .structured.form import AnswerForm

# Both vLLM and llama.cpp follow these, beside the end tokens, the length and the seed.
SETTINGS = (
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty"),
    *("sequence_bias", "bad_words_ids", "suppress_tokens", "min_new_tokens"),
)
SERVER_SETTINGS = ("route", "seed", "max_new_tokens", "max_length", "stop_strings", "eos_token_id")
# JSON has no infinity.
BANNED = -1e9


class ExportedRouter(ServedModel):
    """An export's router, which keeps the centre's embedding and layers only if it reads them."""

    def _fill_and_check(self, load: Load, info: dict[str, Any]) -> None:
        super()._fill_and_check(load, info)
        if self.router is None or not self.router.layers:
            # They are still mapped from their file, so no copy is ever made.
            self.backbone.to_empty(device="meta")


class ExportPreparer(Preparer):
    """`names` stand for the routed merge. `context` is the engine's, which may be the shorter."""

    def __init__(self, names: Sequence[str], folder: Path, title: str, context: int) -> None:
        router = MergedRepository(folder / ROUTER)
        model = ExportedRouter.from_pretrained(router.source.folder)
        super().__init__(names[0], model, router.tokenizer())
        self.aliases, self.title, self.context = names[1:], title, min(self.context, context)

    def notes(self) -> list[str]:
        """Return a line for each saved setting that the engine lacks."""
        saved = {"the model": self.model.generation_config.to_diff_dict()}
        saved |= {expert.name: expert.sampling for expert in self.config.experts}
        return [
            f"{self.title} cannot follow the {name} of {owner}. A request that would use it is "
            "refused, unless its generation_config turns that setting off."
            for owner, settings in saved.items()
            for name in _unsupported(settings)
        ]

    async def prepare(self, body: Body, key_experts: Collection[str] | None = None) -> Prepared:
        if body.model in self.aliases and body.model not in self.config.expert_names:
            body = body.model_copy(update={"model": self.name})
        return await super().prepare(body, key_experts)

    def _generation(
        self, route: Route, request: Request, chosen: dict[str, Any], form: AnswerForm | None
    ) -> Prepared:
        generation = super()._generation(route, request, chosen, form)
        if unsupported := _unsupported(generation.settings):
            name = unsupported[0]
            owner = "this request" if name in chosen else generation.expert
            raise RequestError(
                f"{self.title} cannot follow the {name} of {owner}. Turn it off in "
                "generation_config, or serve with --engine transformers.",
                f"generation_config.{name}",
            )
        settings = {name: value for name, value in generation.settings.items() if name in SETTINGS}
        # In transformers, the merged model's own head hides these.
        hidden = [
            *settings.get("suppress_tokens", ()),
            *(t for span in request.unknown_tokens for t in range(*span)),
        ]
        settings["suppress_tokens"] = [t for t in hidden if t < self.text_config.vocab_size]
        generation = replace(generation, settings=settings)
        if [*token_biases(generation).values()].count(BANNED) >= self.text_config.vocab_size:
            raise field_error("generation_config", "These settings leave no token to draw.")
        return generation


def _unsupported(settings: dict[str, Any]) -> list[str]:
    """Return the names of the settings that would change the answer, and that the engines lack."""
    idle = {*SETTINGS, *SERVER_SETTINGS, *BEAMS_ONLY}
    idle |= set() if settings.get("do_sample") else SAMPLING_ONLY
    names = [
        name
        for name, value in settings.items()
        if name in Settings.model_fields and name not in idle
        if value not in (None, [], NEUTRAL.get(name))
    ]
    phrases = {
        "sequence_bias": [phrase for phrase, _ in _bias_pairs(settings)],
        "bad_words_ids": settings.get("bad_words_ids") or (),
    }
    return names + [name for name in phrases if any(len(one) > 1 for one in phrases[name])]


def _bias_pairs(settings: dict[str, Any]) -> Iterable[tuple[Sequence[int], float]]:
    biases = settings.get("sequence_bias") or ()
    return biases.items() if isinstance(biases, dict) else biases


def token_biases(generation: Generation) -> dict[int, float]:
    """Return all that the settings add to single tokens' scores."""
    settings, ends = generation.settings, generation.end_tokens
    found = {phrase[0]: max(bias, BANNED) for phrase, bias in _bias_pairs(settings)}
    bad = [phrase[0] for phrase in settings.get("bad_words_ids", ())]
    banned = [*(token for token in bad if token not in ends), *settings.get("suppress_tokens", ())]
    return found | dict.fromkeys(banned, BANNED)
