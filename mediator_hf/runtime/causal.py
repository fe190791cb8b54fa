"""Routes a forward pass so that no answer helps to choose the experts that score it.

The main pass runs on each sequence's last route. Each earlier route then reads the sequence again,
as far as it is needed, and its results replace those of the main pass at its own positions.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .generation import IGNORED_LABEL
from .packing import Packing
from .spans import Span

# Each distinct route costs a pass. Past this many, a sentence takes a similar earlier route.
MOST_ROUTES = 8
SAME_WEIGHT = 1e-6


class Text(NamedTuple):
    """One sequence of a call, without its padding. Its tokens lie in the `columns` of a `row`, and
    what it attends to starts in the column `first`."""

    row: int
    first: int
    columns: list[int]
    ids: list[int]
    scored: list[bool]


class Stretch(NamedTuple):
    """The `columns` of a text whose results come from the route with these `weights` [experts]."""

    text: Text
    weights: Tensor
    columns: list[int]


def scored_tokens(ids: Tensor, labels: Tensor | None, shifted: Tensor | None) -> Tensor | None:
    """Return which of `ids` are scored. Those that a cache holds count as the first new one."""
    if shifted is not None:
        labels = torch.cat([shifted[:, :1], shifted[:, :-1]], dim=1)
    if labels is None:
        return None
    scored = labels.cpu() != IGNORED_LABEL
    return torch.cat([scored[:, :1].expand(-1, ids.shape[1] - scored.shape[1]), scored], dim=1)


def texts_in(
    ids: Tensor, real: Tensor, scored: Tensor | None, packing: Packing | None
) -> Iterator[Text]:
    place, width = 0, ids.shape[1]
    for length in packing.lengths if packing else [width] * len(ids):
        (row, start), place = divmod(place, width), place + length
        columns = (real[row, start : start + length].nonzero()[:, 0] + start).tolist()
        flags = [] if scored is None else scored[row, columns].tolist()
        if packing and len(flags) > 1:
            # A packed sequence's first token is never scored, which does not make it a prompt.
            flags[0] = flags[1]
        first = columns[0] if packing and columns else 0
        yield Text(row, first, columns, ids[row, columns].tolist(), flags)


def length_before_padding(text: Text, padding: set[int | None]) -> int:
    """Scorers such as lm-eval pad on the right and pass no mask."""
    length = len(text.ids)
    while length and text.ids[length - 1] in padding and not any(text.scored[length - 1 : length]):
        length -= 1
    return length


def stretches_of(
    text: Text, spans: list[Span], wanted: set[int], route: Callable[[list[list[int]]], Tensor]
) -> list[Stretch]:
    """Return a stretch for each distinct route that the `wanted` columns take, and last of all that
    of the text's end. `route` gives the weights [prompts, experts] of some prompts."""
    stops = [*(span.start for span in spans[1:]), len(text.ids)]
    parts = [
        (span, [column for column in text.columns[span.start : stop] if column in wanted])
        for span, stop in zip(spans, stops, strict=True)
    ]
    needed = [part for part in parts[:-1] if part[1]] + parts[-1:]
    # Only a sentence's route depends on the routes before it.
    parts = parts if any(span.is_sentence for span, _ in needed) else needed
    routes = route([text.ids[: span.read] for span, _ in parts])
    stretches: list[Stretch] = []
    for (span, columns), weights in zip(parts, routes, strict=True):
        gaps = [float((known.weights - weights).abs().max()) for known in stretches]
        borrows = span.is_sentence and len(stretches) >= MOST_ROUTES
        usable = [
            index
            for index, known in enumerate(stretches)
            if gaps[index] <= SAME_WEIGHT
            or (borrows and known.weights.argmax() == weights.argmax())
        ]
        if usable:
            columns = (known := stretches.pop(min(usable, key=gaps.__getitem__))).columns + columns
            weights = known.weights
        stretches.append(Stretch(text, weights, columns))
    return stretches


def cut_inputs(inputs: dict[str, Tensor], stretch: Stretch) -> dict[str, Tensor]:
    """Return the part of each input [..., rows or 1, tokens] that the stretch's pass reads."""
    row, columns = stretch.text.row, slice(stretch.text.first, stretch.columns[-1] + 1)
    return {
        name: value[..., min(row, value.shape[-2] - 1), None, columns]
        for name, value in inputs.items()
    }


def kept_columns(width: int, past: int, logits_to_keep: int | Tensor) -> list[int]:
    """Return the columns that get logits, when a cache holds the first `past` of `width`."""
    kept = (
        logits_to_keep.cpu() if isinstance(logits_to_keep, Tensor) else slice(-logits_to_keep, None)
    )
    return torch.arange(past, width, device="cpu")[kept].tolist()


def make_writable(output: Any) -> None:
    """Autograd may need the main pass's tensors as they are."""
    output.logits = output.logits.clone() if output.logits.requires_grad else output.logits
    for name in {"hidden_states", "attentions"} & output.keys():
        output[name] = tuple(value if value is None else value.clone() for value in output[name])


def splice(output: Any, part: Any, stretch: Stretch, kept: list[int], past: int) -> None:
    """Put the results of a stretch's pass into `output`, whose logits are those of `kept`."""
    row, stop, columns = stretch.text.row, stretch.columns[-1] + 1, set(stretch.columns)
    # The part is indexed from its end, since it need not have kept its earlier logits.
    places = [place for place, column in enumerate(kept) if column in columns]
    output.logits[row, places] = part.logits[0, [kept[place] - stop for place in places]]
    here, there = ([column - shift for column in stretch.columns] for shift in (past, stop))
    for whole, piece in zip(*(o.get("hidden_states", ()) for o in (output, part)), strict=True):
        whole.movedim(-2, 1)[row, here] = piece.movedim(-2, 1)[0, there]
    for whole, piece in zip(*(o.get("attentions", ()) for o in (output, part)), strict=True):
        if whole is not None:
            whole[row][:, here, stretch.text.first : stop] = piece[0][:, there]
