"""Turns token ids into a route with the topic router, and says why."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from .configuration_mediator import MediatorConfig
from .conversations import Conversation, PromptForm
from .excerpts import known_words
from .routers import states_after
from .routes import Reason, Route, row_weights
from .sentence_encoder import batches_by_length, padded
from .topic_router import Embed, TopicRouter
from .topic_tracking import Reading, TopicTracker

# A smaller share of a blend changes an answer without making it that expert's.
SMALLEST_SHARE = 0.3


def centre_states(
    model: Any,
    layer: nn.Module,
    tokenizer: Any,
    settings: dict[str, Any],
    device: torch.device,
    texts: list[str],
) -> Tensor:
    """[texts, 1, hidden]: the centre's mean state after `layer`."""
    lead, window = settings["lead"], settings["window"]
    encoded = (tokenizer.encode(" " + text, add_special_tokens=False) for text in texts)
    rows = [lead + ids[:window] for ids in encoded]
    pooled: dict[int, Tensor] = {}
    for batch in batches_by_length(rows):
        ids, mask = padded([rows[index] for index in batch])
        # Normalised, since a few tokens have states that are many times larger than the rest.
        states = normalize(states_after(model, layer, ids.to(device)).float().cpu(), dim=-1)
        mask[:, : len(lead)] = False
        means = (states * mask[..., None]).sum(1)
        pooled |= dict(zip(batch, means[:, None], strict=True))
    return torch.stack([pooled[index] for index in range(len(rows))])


def spelling_words(router: TopicRouter, tokenizer: Any) -> dict[str, int]:
    """Spelling is repaired only for a sentence encoder, which knows few misspelt words."""
    if router.encoder is None:
        return {}
    return known_words(tokenizer.get_vocab(), router.encoder.tokenizer.get_vocab())


def blend(logits: Tensor, fallback_logit: Tensor, top_k: int, temperature: float) -> Tensor:
    """Weights for the best experts. One that the fallback beats has no part in them."""
    top = logits.topk(min(top_k, len(logits)))
    shares = ((top.values.double() - top.values[0]) / temperature).softmax(0).float()
    least = SMALLEST_SHARE * 2 / max(2, top_k)
    shares[1:] *= (shares[1:] >= least) & (top.values[1:] > fallback_logit)
    return torch.zeros_like(logits).scatter(0, top.indices, shares / shares.sum())


def hedged(weights: Tensor, fallback_blend: Tensor, margin: float, usual_margin: float) -> Tensor:
    """A prompt that is less clear than the leader's own is moved towards the fallback's blend.

    It may be from a task that no expert knows, where their blend does better than any one of them.
    """
    if margin >= usual_margin or fallback_blend[weights.argmax()] < fallback_blend.max():
        return weights
    return torch.lerp(fallback_blend, weights, margin / usual_margin)


def wrapped_names(forms: Iterable[tuple[str, PromptForm | None]]) -> list[str]:
    return [name for name, form in forms if form and form["wrapper"]]


def fallback_name(config: MediatorConfig) -> str:
    """An expert that stands in for the fallback alone answers under its own name."""
    blended = list(config.fallback_blend or ())
    return blended[0] if len(blended) == 1 else config.fallback


def explanation(router: TopicRouter, reading: Reading | None, winner: int, last: int) -> str:
    if reading is None:
        return "the user has said nothing"
    topics = router.settings["topics"]
    name, figures = (
        topics[reading.nearest]["name"],
        f"{reading.score:.2f} where {reading.floor:.2f} is needed",
    )
    if winner == len(topics) and reading.score >= reading.floor:
        why = f"the system prompt or the other text read points away from {name}"
    elif winner == len(topics):
        why = f"no expert is close; the nearest is {name}, with {figures}"
    elif reading.score < reading.floor and topics[winner]["general"]:
        why = f"no other expert is close enough, and {name} is a general one"
    elif reading.score < reading.floor:
        why = f"the system prompt or the other text read points to {name}"
    else:
        why = f"it is like the prompts of {name}, with {figures}"
    return why + ("; the later turns follow it up" if reading.turn < last else "")


def route_conversations(
    router: TopicRouter,
    config: MediatorConfig,
    conversations: Sequence[Conversation],
    embed: Embed,
    words: dict[str, int],
) -> Route:
    names, topics = list(config.expert_names), router.topics
    fallback = names.index(fallback_name(config))
    in_its_place = torch.tensor(row_weights(config.fallback_blend or config.fallback, names))
    wrapped = wrapped_names(zip(names, config.prompt_forms, strict=True))
    tracker = TopicTracker(router, topics, embed, words, wrapped)
    usual_margins = dict.fromkeys(names, 0.0) | {own.name: own.usual_margin for own in topics}
    weights, probabilities, reasons = [], [], []
    if router.encoder is None:
        # The centre may compute in 16 bits, where neighbours could move a route.
        followed = list(map(tracker.follow, conversations))
    else:
        followed = tracker.follow_all(conversations)
    for conversation, (belief, reading) in zip(conversations, followed, strict=True):
        own = router.by_member(belief, len(names), fallback)
        leader, winner = int(own.argmax()), int(belief.argmax())
        logits = own.log()
        if leader == fallback:
            weights.append(in_its_place)
        else:
            experts = logits.index_fill(0, torch.tensor(fallback), -torch.inf)
            chosen = blend(experts, logits[fallback], config.top_k, config.temperature)
            if config.top_k > 1:
                margin = float(logits[leader] - logits[fallback])
                chosen = hedged(chosen, in_its_place, margin, usual_margins[names[leader]])
            weights.append(chosen)
        probabilities.append(own)
        has_topic = winner < len(topics) and topics[winner].name == names[leader] != "base"
        reasons.append(
            Reason(
                leader=names[leader],
                read=reading.text if reading else "",
                turn=reading.turn if reading else -1,
                fell_back=leader == fallback and not has_topic,
                why=explanation(router, reading, winner, len(conversation.turns) - 1),
            )
        )
    leads = [names.index(reason.leader) for reason in reasons]
    return Route(names, torch.stack(weights), leads, torch.stack(probabilities), tuple(reasons))
