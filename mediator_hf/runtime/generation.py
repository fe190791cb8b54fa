"""Run one call of generate(): route it once, prepare each row, and let the backbone write."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin, LogitsProcessorList, StoppingCriteriaList

from .conversations import Prompt
from .errors import RouteError
from .inputs import are_token_ids, check_inputs, unpadded
from .kv_cache import Stamp, cache_in, empty, length_of, read_stamp, tokens_so_far, write_stamp
from .preparation import Arguments, Request, context_length, prepare_request, token_list
from .routes import Route, RouteRequest, resolve_route
from .row_settings import sampling_settings, stopping_settings, whole_batch_settings

# These follow the caller's own tokens one for one, so a prompt that has them keeps its form.
TIED_TO_TOKENS = ("position_ids", "cache_position", "inputs_embeds")


def prompts_in(arguments: Arguments) -> Any:
    given = (arguments[name] for name in ("inputs", "input_ids", "inputs_embeds"))
    return next((value for value in given if value is not None), None)


def sequences_per_prompt(arguments: Arguments) -> int:
    return max(arguments["num_beams"] or 1, arguments["num_return_sequences"] or 1)


def padding_mask(arguments: Arguments) -> Any:
    """Return the caller's attention mask, else the one that generate() will infer, if any."""
    mask, padding = arguments["attention_mask"], arguments["pad_token_id"]
    if mask is not None or padding is None or not are_token_ids(prompts := prompts_in(arguments)):
        return mask
    return None if int(padding) in token_list(arguments["eos_token_id"]) else prompts != padding


def batch_arguments(requests: list[Request], arguments: Arguments, device: Any) -> Arguments:
    """Return the arguments under which the stock generate() follows each row's request."""
    arguments = arguments.updated(whole_batch_settings(requests))
    ids, mask, starts = prompts_in(arguments), padding_mask(arguments), [0] * len(requests)
    if not are_token_ids(ids):
        # Embeddings take no place in the sequence, and a start token takes one.
        ids = torch.zeros(1, int(ids is None), device=device)
    elif getattr(mask, "ndim", 0) == 2 and arguments["inputs_embeds"] is None:
        starts = mask.long().argmax(1).tolist()
    arguments = arguments.updated(stopping_settings(requests, arguments, ids))
    # Compiled graphs cannot see the route's context variable.
    settings = sampling_settings(requests, arguments, starts) | {"disable_compile": True}
    return arguments.updated(settings)


class RestoringStreamer:
    """Shows a streamer the caller's prompts. generate() sends it the prompts before any token."""

    def __init__(self, streamer: Any, restored: Callable[[Tensor], Tensor]) -> None:
        self.streamer, self.restored, self.started = streamer, restored, False

    def put(self, tokens: Tensor) -> None:
        self.streamer.put(tokens if self.started else self.restored(tokens))
        self.started = True

    def __getattr__(self, name: str) -> Any:
        return getattr(self.streamer, name)


class ReformattedPrompts:
    """The model reads `ids`, in the experts' forms, while the caller sees only the ids `given`."""

    def __init__(self, given: Tensor, rows: list[Any], padding: int) -> None:
        width, self.given = max(map(len, rows)), given
        self.ids = given.new_tensor([[padding] * (width - len(row)) + row for row in rows])
        self.mask = given.new_tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows])

    def restored(self, sequences: Tensor) -> Tensor:
        """Return the caller's prompts, followed by what has been written in `sequences`."""
        given = self.given.repeat_interleave(len(sequences) // len(self.given), dim=0)
        return torch.cat([given.to(sequences.device), sequences[:, self.ids.shape[1] :]], dim=1)

    def applied_to(self, arguments: Arguments, context: int) -> Arguments:
        """Return the arguments with the new prompts, whose callbacks are shown the old ones."""
        replaced = ("inputs", "token_type_ids")
        given = {name: value for name, value in arguments.given.items() if name not in replaced}
        given |= {"input_ids": self.ids, "attention_mask": self.mask}
        if criteria := given.get("stopping_criteria"):
            given["stopping_criteria"] = StoppingCriteriaList(map(self._restoring, criteria))
        if steps := given.get("logits_processor"):
            given["logits_processor"] = LogitsProcessorList(map(self._restoring, steps))
        if allowed := given.get("prefix_allowed_tokens_fn"):
            given["prefix_allowed_tokens_fn"] = lambda row, ids: allowed(
                row, torch.cat([self.given[row].to(ids), ids[self.ids.shape[1] :]])
            )
        if given.get("streamer") is not None:
            given["streamer"] = RestoringStreamer(given["streamer"], self.restored)
        return replace(arguments, given=given).updated(self._limits(arguments, context))

    def _restoring(self, callback: Any) -> Callable[..., Any]:
        def call(input_ids: Tensor, scores: Tensor, **kwargs: Any) -> Any:
            return callback(self.restored(input_ids), scores)

        # generate() looks for this attribute, to pad finished rows.
        if hasattr(callback, "eos_token_id"):
            vars(call)["eos_token_id"] = callback.eos_token_id
        return call

    def _limits(self, arguments: Arguments, context: int) -> dict[str, int]:
        """Return limits that allow as many new tokens as before, but never newly overflow."""
        old, new, limits = self.given.shape[1], self.ids.shape[1], {}
        for end in ("min", "max"):
            count, length = arguments[f"{end}_new_tokens"], arguments[f"{end}_length"]
            if count and old + count <= context < new + count:
                limits[f"{end}_new_tokens"] = context - new
            elif length and count is None:
                moved = max(0, length + new - old)
                limits[f"{end}_length"] = moved if length > context else min(moved, context)
        return limits


class GenerateCall:
    """One call of a merged model's generate(), with the arguments of the stock one."""

    def __init__(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        named = inspect.signature(GenerationMixin.generate).bind(None, *args, **kwargs).arguments
        del named["self"]
        named |= named.pop("kwargs", {})
        self.model, self.arguments = model, Arguments(named, model.generation_config)
        self.prompts, self.mask = prompts_in(self.arguments), named.get("attention_mask")
        self.cache = cache_in(named)
        self.stamp = read_stamp(self.cache)
        # A draft model goes on from the tokens that its main model has, as they are.
        self.is_draft = bool(self.arguments["is_assistant"])
        self.has_whole_text = not self.is_draft and self._has_whole_text()

    @torch.no_grad()
    def run(self, requested: RouteRequest | None) -> Any:
        route = self._route(requested)
        requests, reformatted = self._prepare(route)
        arguments = self.arguments
        if reformatted:
            arguments = reformatted.applied_to(arguments, context_length(self.model.config))
        # An expert's min_length counts from its form of the prompt, so this step comes second.
        arguments = batch_arguments(requests, arguments, self.model.device)
        route = route.repeated(sequences_per_prompt(arguments))
        if self.has_whole_text and self._is_stale(route, prompts_in(arguments), bool(reformatted)):
            empty(self.cache)
        forced = requested is not None or bool(self.stamp and self.stamp.forced)
        stamp = Stamp(route, forced, bool(reformatted))
        write_stamp(self.cache, stamp)

        with self.model.running(self.model.route_context(route, generating=True)):
            output = self.model.backbone.generate(**arguments.given)

        read = output if isinstance(output, Tensor) else output.sequences
        if arguments["pad_token_id"] is not None:
            # Beam search pads with -1 when the rows share no end token.
            read.masked_fill_(read == -1, int(arguments["pad_token_id"]))
        returned = reformatted.restored(read) if reformatted else read
        if self.has_whole_text:
            # The rows that beam search returns are not those of its cache.
            tokens = None if (arguments["num_beams"] or 1) > 1 else read.to("cpu", copy=True)
            stamp = replace(stamp, tokens=tokens, returned=returned.tolist())
        if isinstance(output, Tensor):
            write_stamp(self.cache, stamp)
            return returned
        write_stamp(cache_in(output), stamp)
        output.sequences = returned
        return output

    def _has_whole_text(self) -> bool:
        """Return whether the prompts are ids from the start, not only those the cache lacks."""
        if not are_token_ids(self.prompts) or self.stamp is None:
            return are_token_ids(self.prompts)
        width = self.prompts.shape[1]
        if not isinstance(self.mask, Tensor) or not self.mask[:, width:].any():
            was_generated = self.stamp.reformatted or self.stamp.returned is not None
            return was_generated or width > (length_of(self.cache) or 0)
        if self.stamp.reformatted:
            raise RouteError(
                "This cache holds a prompt that was put into its expert's form. Pass the whole "
                "conversation, not only its new tokens, or load with reformat_prompts=False."
            )
        return False

    def _route(self, requested: RouteRequest | None) -> Route:
        """Route a new turn as with no cache. An answer that goes on keeps the cache's route."""
        config, prompts, stamp = self.model.config, self.prompts, self.stamp
        if prompts is None:
            # Generation starts from the start token alone.
            return resolve_route(config.fallback if requested is None else requested, config, 1)
        check_inputs(prompts)
        if requested is not None:
            return resolve_route(requested, config, len(prompts))
        is_whole = self.has_whole_text
        if stamp and (stamp.forced or not is_whole or prompts.tolist() == stamp.returned):
            repeats = sequences_per_prompt(self.arguments)
            if stamp.route and len(stamp.returned or ()) == len(prompts):
                # The experts' own settings may have given the last call its beams.
                repeats = max(1, len(stamp.route) // len(prompts))
            kept = stamp.route_of(config.expert_names, len(prompts) * repeats)
            if not (stamp.forced or is_whole or self.is_draft or prompts.shape[1] == 1):
                self._check_new_tokens(stamp)
            return kept.select(range(0, len(kept), repeats))
        if prompts.is_floating_point():
            raise RouteError("inputs_embeds cannot be routed. Pass route=.")
        return self.model.route(prompts, self.mask)

    def _check_new_tokens(self, stamp: Stamp) -> None:
        """Refuse tokens after a cache's own if the whole text would have taken another route."""
        ids = tokens_so_far(self.cache, self.prompts)
        if ids is not None and getattr(self.mask, "shape", None) != ids.shape:
            # The prompts are no continuation, but the very text that the cache has read.
            ids = self.prompts
        if ids is None or stamp.has_other_route(self.model.route(ids, self.mask)):
            raise RouteError(
                "The cache was filled on a route that the new tokens may not share. Pass the whole "
                "conversation, not only its new tokens, or pass route=."
            )

    def _prepare(self, route: Route) -> tuple[list[Request], ReformattedPrompts | None]:
        """Return each row's request, and the prompts in their new forms if any has changed."""
        arguments, mask = self.arguments, padding_mask(self.arguments)
        may_reformat = self.has_whole_text and all(arguments[n] is None for n in TIED_TO_TOKENS)
        rows = [route.select([row]) for row in range(len(route))]
        if not may_reformat or (mask is not None and getattr(mask, "ndim", None) != 2):
            return [prepare_request(self.model, row, arguments) for row in rows], None
        given = unpadded(self.prompts, mask)
        requests = [
            prepare_request(self.model, row, arguments, Prompt(ids))
            for row, ids in zip(rows, given, strict=True)
        ]
        if (prompts := [request.prompt for request in requests]) == given:
            return requests, None
        padding = max(arguments.defaults.pad_token_id or 0, 0)
        return requests, ReformattedPrompts(self.prompts, prompts, padding)

    def _is_stale(self, route: Route, ids: Tensor, reformatted: bool) -> bool:
        """Return whether the cache holds anything but the start of `ids`, read on this route."""
        if (stamp := self.stamp) is None:
            return False
        if stamp.has_other_route(route):
            return True
        if stamp.returned is None:
            # As in transformers, a caller who filled the cache by hand vouches for its tokens.
            return stamp.reformatted or reformatted
        if stamp.tokens is None:
            return True
        # generate() has read all but the last token that it wrote.
        length = length_of(self.cache) or stamp.tokens.shape[1] - 1
        return length >= ids.shape[1] or not stamp.tokens[:, :length].equal(ids[:, :length].cpu())
