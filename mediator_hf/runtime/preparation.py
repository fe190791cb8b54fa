"""Prepare a routed prompt for its lead expert. generate(), the server and export all use this."""

import copy
import sys
from dataclasses import dataclass
from typing import Any

import torch
from transformers import GenerationConfig

from .configuration_mediator import SAMPLING_DEFAULTS, MediatorConfig
from .conversations import Prompt
from .routes import Route, stand_ins, vocabulary_experts


@dataclass(frozen=True)
class Arguments:
    """The keyword arguments `given` to generate(), over the model's own `defaults`."""

    given: dict[str, Any]
    defaults: GenerationConfig

    def __getitem__(self, name: str) -> Any:
        """Return what generate() will use: its argument, else its config's, else the model's."""
        if name in self.given:
            return self.given[name]
        value = getattr(self.given.get("generation_config"), name, None)
        return getattr(self.defaults, name, None) if value is None else value

    def is_chosen(self, name: str, saved: Any) -> bool:
        """Return whether the caller chose a setting, for which the merge saved `saved`."""
        config = self.given.get("generation_config")
        if name in self.given or name in getattr(config, "chosen_settings", ()):
            return True
        # Only a config that was read from a file, or copied from the model's, has a version.
        is_new = not getattr(config, "transformers_version", None)
        if is_new and getattr(config, name, None) is not None:
            return True
        return self[name] not in (None, saved)

    def updated(self, changes: dict[str, Any]) -> "Arguments":
        """Return these arguments with `changes`. They go into the caller's config if there is one,
        since generate() warns of settings that are given beside it."""
        if not changes or self.given.get("generation_config") is None:
            return Arguments(self.given | changes, self.defaults)
        config = copy.deepcopy(self.given["generation_config"])
        # None in a config means the model's default, so such a change stays an argument.
        values = {name: value for name, value in changes.items() if value is not None}
        unused = config.update(**values) | dict.fromkeys(changes.keys() - values.keys())
        others = {name: value for name, value in self.given.items() if name not in changes}
        return Arguments(others | unused | {"generation_config": config}, self.defaults)


@dataclass(frozen=True)
class Request:
    """What one row's route adds to a call.

    Attributes:
        prompt: The token ids in the form that the lead expert was trained on, if any were given.
        end_tokens: The ids at which the answer stops.
        settings: The lead expert's generation settings, for those that the caller left open. None
            means that the expert sets no value where another expert does.
        unknown_tokens: The half-open ranges of ids that the answer must not hold.
    """

    prompt: list[int] | None
    end_tokens: list[int]
    settings: dict[str, Any]
    unknown_tokens: list[list[int]]


def token_list(tokens: Any) -> list[int]:
    """Return None, one id or several as a list."""
    return [] if tokens is None else torch.as_tensor(tokens).flatten().tolist()


def context_length(config: MediatorConfig) -> int:
    return getattr(config, "max_position_embeddings", None) or sys.maxsize


def prepare_request(
    model: Any,
    route: Route,
    arguments: Arguments,
    prompt: Prompt | None = None,
    context: int | None = None,
) -> Request:
    """Combine a route of one row with what the caller chose, which always wins.

    The `prompt` stays as it is if only its new form would overflow the `context`.
    """
    config, (lead,) = model.config, route.lead_experts
    experts = config.experts

    ids = None if prompt is None else prompt.ids
    if prompt is not None and config.reformat_prompts and (form := experts[lead].prompt_form):
        reformatted = model.conversation_reader().reformatted(prompt.ids, form, prompt.messages)
        overflows = len(prompt.ids) < (context or context_length(config)) <= len(reformatted)
        ids = prompt.ids if overflows else reformatted

    # The merge saved the end tokens of all its experts. Any other set is the caller's choice.
    end_tokens = token_list(arguments["eos_token_id"])
    if set(end_tokens) == {token for expert in experts for token in expert.end_tokens}:
        answering = [lead, *stand_ins(route.weights[0], lead, config)]
        theirs = [token for expert in answering for token in experts[expert].end_tokens]
        end_tokens = list(dict.fromkeys(theirs)) or end_tokens

    # The merge saved a value for each common setting on which experts differ, and no rarer one.
    sampling, saved = experts[lead].sampling, dict(config.shared_sampling)
    for name in sampling.keys() - SAMPLING_DEFAULTS.keys():
        saved[name] = GenerationConfig._get_default_generation_params().get(name)
    settings = {n: sampling.get(n) for n in saved if not arguments.is_chosen(n, saved[n])}

    (vocabulary,) = vocabulary_experts(route, config)
    return Request(ids, end_tokens, settings, experts[vocabulary].unknown_tokens)
