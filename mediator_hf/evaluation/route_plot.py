"""Draw heat maps of the experts that a router confuses."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy
from matplotlib import style
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap, to_rgb
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from mediator_hf.repository.report.plots import LOOK, ROUTED, WIDTH
from mediator_hf.runtime.errors import OptionError, OutputError
from mediator_hf.validation import user_path

from .routed_rows import Pairs, RoutedPrompt, close_calls, confusions, outcomes, short_name

MOST_EXPERTS = 24
# These are in inches, as WIDTH is.
LARGEST_CELL, LETTER, HEADING, MARGIN = 0.7, 0.085, 0.8, 0.55
SHADES = LinearSegmentedColormap.from_list("confused", ["#dcecf6", ROUTED])
PLAIN = "#e3e5e8"


class HeatMap(NamedTuple):
    """This is one square of counts, with the experts `names` along both of its sides.

    The `confused` pairs are shaded by their counts, and the `plain` ones are grey. `key` says what
    those two kinds are, and `sides` what the first and the second of a pair are.
    """

    title: str
    note: str
    sides: tuple[str, str]
    key: tuple[str, str]
    names: list[str]
    confused: Pairs
    plain: Pairs

    @property
    def margin(self) -> float:
        """The inches that the names and the side's label take, on the left and below."""
        return MARGIN + LETTER * max((len(short_name(name)) for name in self.names), default=0)

    @property
    def side(self) -> float:
        """The square's side in inches."""
        return min(LARGEST_CELL * len(self.names), WIDTH - self.margin - 0.2)

    @property
    def height(self) -> float:
        return HEADING + (self.side + self.margin if self.names else 0)


def plot_path(file: str | os.PathLike[str]) -> Path:
    """Return where to save a picture, or say why it cannot go there."""
    path = user_path(file)
    if path.suffix.lower() != ".png":
        raise OptionError(f"the picture is a PNG file, so its name must end in .png: {file}")
    if not os.path.isdir(path.parent):  # noqa: PTH112 (pathlib raises if it is not permitted)
        raise OutputError(f"cannot write {file}: there is no folder {path.parent}")
    return path


def draw_confusions(rows: Sequence[RoutedPrompt], file: str | os.PathLike[str]) -> None:
    """Save the heat maps, in a way that the user's matplotlib settings cannot change."""
    path = plot_path(file)
    with style.context(["default", LOOK]):
        figure = confusion_figure(rows)
        try:
            figure.savefig(path, dpi=100, metadata={"Software": None})
        except OSError as error:
            raise OutputError(f"cannot write {file}: {error.strerror or error}") from error


def confusion_figure(rows: Sequence[RoutedPrompt]) -> Figure:
    """Chart the labelled rows' mistakes, and under them the close calls of the other rows."""
    maps = []
    if labelled := outcomes(rows):
        wrong = confusions(rows)
        words = "Which experts are confused", ("labelled", "chosen"), ("wrong", "right")
        maps.append(_heat_map(*words, wrong, labelled - wrong))
    if unlabelled := [row for row in rows if row.expert is None]:
        clear = Counter((r.reason.leader,) * 2 for r in unlabelled if not r.is_close_call)
        words = "Close calls among rows with no label", ("leader", "runner-up"), ("close", "clear")
        maps.append(_heat_map(*words, close_calls(unlabelled), clear))
    top = sum(heat_map.height for heat_map in maps)
    figure = Figure(figsize=(WIDTH, top))
    for heat_map in maps:
        _draw(figure, heat_map, top)
        top -= heat_map.height
    return figure


def _heat_map(
    title: str, sides: tuple[str, str], key: tuple[str, str], confused: Pairs, plain: Pairs
) -> HeatMap:
    """Choose the experts to show: all if they fit, or else those of the commonest confusions."""
    names = sorted({name for pair in (*confused, *plain) for name in pair})
    note = f"{key[0].capitalize()}: {confused.total():,} of {(confused + plain).total():,} rows."
    if (count := len(names)) > MOST_EXPERTS:
        # In this order, two experts that are confused lie side by side.
        kept: dict[str, None] = {}
        for pair, _ in confused.most_common():
            if len(kept.keys() | pair) <= MOST_EXPERTS:
                kept |= dict.fromkeys(pair)
        if names := list(kept):
            shown = sum(rows for pair, rows in confused.items() if kept.keys() >= set(pair))
            note += f" These {len(names)} of the {count:,} experts hold {shown:,} of those."
    return HeatMap(title, note, sides, key, names, confused, plain)


def _draw(figure: Figure, heat_map: HeatMap, top: float) -> None:
    """Draw a heat map with its heading, from `top` inches above the figure's foot downwards."""
    height, side, names = figure.get_figheight(), heat_map.side, heat_map.names
    figure.text(0.015, (top - 0.3) / height, heat_map.title, size="large", weight="bold")
    figure.text(0.015, (top - 0.58) / height, heat_map.note)
    if not names:
        return
    colours = zip(heat_map.key, (ROUTED, PLAIN), strict=True)
    handles = [Patch(color=colour, label=label) for label, colour in colours]
    corner = 1, top / height
    figure.legend(handles=handles, loc="upper right", bbox_to_anchor=corner, ncols=2, frameon=False)
    left, bottom = max(heat_map.margin, (WIDTH - side) / 2), top - HEADING - side
    axes = figure.add_axes((left / WIDTH, bottom / height, side / WIDTH, side / height))
    _fill(axes, heat_map)
    places, labels = range(len(names)), [short_name(name) for name in names]
    axes.set_xticks(places, labels, rotation=90, size="small")
    axes.set_yticks(places, labels, size="small")
    axes.set(ylabel=heat_map.sides[0], xlabel=heat_map.sides[1])
    # Faint lines lead the eye from a lone cell to its two names.
    edges = [place + 0.5 for place in places]
    axes.hlines(edges, -0.5, edges[-1], PLAIN, linewidth=0.5)
    axes.vlines(edges, -0.5, edges[-1], PLAIN, linewidth=0.5)


def _fill(axes: Axes, heat_map: HeatMap) -> None:
    """Colour the cells, and write each one's count in it."""
    places = {name: place for place, name in enumerate(heat_map.names)}
    colours = numpy.ones((len(places), len(places), 3))
    most, cell_points = max(heat_map.confused.values(), default=1), 72 * heat_map.side / len(places)
    for pair, count in (heat_map.plain + heat_map.confused).items():
        if not places.keys() >= set(pair):
            continue
        row, column, shade = places[pair[0]], places[pair[1]], heat_map.confused[pair] / most
        colours[row, column] = to_rgb(SHADES(shade) if shade else PLAIN)
        ink, size = "white" if shade > 0.6 else "black", min(9, 1.4 * cell_points / len(str(count)))
        axes.text(column, row, str(count), ha="center", va="center", color=ink, size=size)
    axes.imshow(colours, interpolation="nearest")
