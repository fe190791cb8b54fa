"""The routing step in front of an engine that runs an export, and has a sampler of its own."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from mediator_hf.exporting.manifest import ROUTER
from mediator_hf.repository.reader import MergedRepository
from mediator_hf.runtime.errors import OptionError
from mediator_hf.runtime.routes import Route

from .dispatch import MergeDispatcher
from .engine import Generation
from .requests import Body
from .settings import NEUTRAL, Settings

# What both vLLM and llama.cpp can do, beside the end tokens, the length and the seed.
SETTINGS = (
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty"),
    *("sequence_bias", "bad_words_ids", "suppress_tokens", "min_new_tokens"),
)
SERVER_SETTINGS = ("route", "seed", "max_new_tokens", "stop_strings", "eos_token_id")
# JSON has no infinity.
BANNED = -1e9

Weights = dict[str, float]


class ExportDispatcher(MergeDispatcher):
    """`names` stand for the routed merge. `context` is the engine's, which may be the shorter."""

    def __init__(self, names: Sequence[str], folder: Path, title: str, context: int) -> None:
        router = MergedRepository(folder / ROUTER)
        super().__init__(names[0], router.load(), router.tokenizer())
        self.aliases, self.title, self.context = names[1:], title, min(self.context, context)
        self.rounded: Callable[[Weights], Weights] = dict

    def notes(self) -> list[str]:
        """A line for each saved setting that the engine will not follow."""
        saved = {"the model": self.defaults.to_diff_dict()}
        saved |= dict(zip(self.experts, self.config.expert_sampling, strict=True))
        return [
            f"Warning: {self.title} has no {name}, so that setting of {owner} has no effect."
            for owner, settings in saved.items()
            for name in self._unsupported(settings)
        ]

    def _unsupported(self, settings: dict[str, Any]) -> list[str]:
        return [
            name
            for name, value in settings.items()
            if name in Settings.model_fields and name not in (*SETTINGS, *SERVER_SETTINGS)
            if value not in (None, NEUTRAL.get(name))
        ]

    async def dispatch(self, body: Body) -> Generation:
        if body.model in self.aliases and body.model not in self.experts:
            body = body.model_copy(update={"model": self.name})
        return await super().dispatch(body)

    def _check(self, name: str | None, chosen: dict[str, Any]) -> None:
        super()._check(name, chosen)
        if unsupported := self._unsupported(chosen):
            raise OptionError(f"{self.title} has no {unsupported[0]}. --engine transformers has.")
        for setting in ("sequence_bias", "bad_words_ids"):
            if any(len(phrase) > 1 for phrase in chosen.get(setting, ())):
                raise OptionError(f"{self.title} takes only single tokens in {setting}.")

    def _follow(self, route: Route, prompt: list[int], chosen: dict[str, Any]) -> Generation:
        generation = super()._follow(route, prompt, chosen)
        settings = {name: own for name, own in generation.settings.items() if name in SETTINGS}
        # In transformers, the merged model's own head hides these.
        unknown = self.config.unknown_tokens[self.experts.index(next(iter(generation.route)))]
        hidden = [
            *settings.get("suppress_tokens", ()),
            *(t for span in unknown for t in range(*span)),
        ]
        settings["suppress_tokens"] = [t for t in hidden if t < self.text_config.vocab_size]
        return replace(generation, route=self.rounded(generation.route), settings=settings)


def token_biases(generation: Generation) -> dict[int, float]:
    """All that the settings add to single tokens' scores."""
    settings, ends = generation.settings, generation.end_tokens
    biases = settings.get("sequence_bias") or ()
    pairs = biases.items() if isinstance(biases, dict) else biases
    found = {phrase[0]: max(bias, BANNED) for phrase, bias in pairs if len(phrase) == 1}
    bad = [own[0] for own in settings.get("bad_words_ids", ()) if len(own) == 1]
    banned = [*(token for token in bad if token not in ends), *settings.get("suppress_tokens", ())]
    return found | dict.fromkeys(banned, BANNED)
