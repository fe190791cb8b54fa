"""Draw the card's pictures: conflict by layer, where each expert's bytes went, and the mixes."""

import math
from collections.abc import Callable
from itertools import groupby
from pathlib import Path

from matplotlib import style
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from .report import MOST_ROWS, SHOWN_ROWS, ExpertReport, Report

# Above this coefficient, a cell is too dark for black text.
DARK_FROM = 1.1
CONFLICT_FILE, BYTES_FILE, MIXES_FILE = "conflict.png", "bytes.png", "mixes.png"
# A picture of more rows than this could not be read. The card's table has every topic.
MOST_MIX_ROWS = 120
WIDTH = 8.0  # inches, like the margins below
ROUTED, SHARED = "#0072b2", "#b8bcc2"
PART_COLOURS = {
    "attention": "#0072b2",
    "mlp": "#e69f00",
    "embeddings": "#009e73",
    "norms": "#cc79a7",
}
LOOK = {"axes.spines.top": False, "axes.spines.right": False, "text.parse_math": False}


def draw_plots(folder: Path, report: Report) -> list[str]:
    """Draw the pictures that the report has figures for, and return their file names."""
    figures: dict[str, Callable[[Report], Figure]] = {}
    if _layer_panels(report):
        figures[CONFLICT_FILE] = conflict_figure
    if _experts_with_deltas(report):
        figures[BYTES_FILE] = bytes_figure
    if report.topics:
        figures[MIXES_FILE] = mixes_figure
    for name, make_figure in figures.items():
        draw_picture(make_figure, report, folder / name)
    return list(figures)


def draw_picture(make_figure: Callable[[Report], Figure], report: Report, path: Path) -> None:
    """Save one figure, in a way that the user's matplotlib settings cannot change."""
    with style.context(["default", LOOK]):
        make_figure(report).savefig(path, dpi=100, metadata={"Software": None})


def _experts_with_deltas(report: Report) -> list[ExpertReport]:
    return [expert for expert in [*report.experts, report.base] if expert.bytes_by_part]


def _short(name: str) -> str:
    return name if len(name) <= 24 else f"{name[:11]}…{name[-12:]}"


def _figure(title: str, height: float, left: float, right: float, key: dict[str, str]) -> Figure:
    """Return an empty figure. Its margins are fixed, as a layout engine would draw it twice."""
    figure = Figure(figsize=(WIDTH, height))
    figure.subplots_adjust(left / WIDTH, 0.55 / height, 1 - right / WIDTH, 1 - 0.7 / height, 0, 0.4)
    figure.suptitle(title, x=0.015, y=1 - 0.12 / height, ha="left", fontweight="bold")
    handles = [Patch(color=colour, label=label) for label, colour in key.items()]
    figure.legend(handles=handles, loc="upper right", ncols=len(key), frameon=False)
    return figure


def _layer_panels(report: Report) -> dict[str, list[float]]:
    """Return, by title, each figure that the report has for every layer."""
    layers, panels = report.layers, {}
    if any(layer.conflict is not None for layer in layers):
        title = ": ".join(filter(None, ["Conflict", report.conflict_measure]))
        panels[title] = [layer.conflict or 0.0 for layer in layers]
    if any(layer.routed for layer in layers):
        panels["All experts' deltas, MB"] = [layer.bytes / 1e6 for layer in layers]
    return panels


def conflict_figure(report: Report) -> Figure:
    """Chart each layer's conflict and bytes, coloured by whether the layer is routed."""
    layers, panels = report.layers, _layer_panels(report)
    key = {"routed": ROUTED, "shared": SHARED}
    figure = _figure("What was routed", 1.2 + 1.6 * len(panels), 0.8, 0.2, key)
    colours = [ROUTED if layer.routed else SHARED for layer in layers]
    for row, (title, values) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(len(panels), 1, row, xlim=(-0.6, len(layers) - 0.4))
        axes.bar(range(len(layers)), values, color=colours)
        axes.set_title(title, loc="left", fontsize="medium", y=1.02)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.yaxis.set_major_locator(MaxNLocator(4))
        axes.yaxis.set_major_formatter("{x:g}")  # a shared exponent would run into the title
    axes.set_xlabel("layer")
    return figure


def bytes_figure(report: Report) -> Figure:
    """Chart each expert's bytes, divided by the part of the model that they change."""
    experts = _experts_with_deltas(report)
    title = "Where the bytes went"
    if len(experts) > MOST_ROWS:
        title = f"The {SHOWN_ROWS} largest of {len(report.experts):,} experts"
        experts = sorted(experts, key=lambda expert: -expert.bytes)[:SHOWN_ROWS]
    parts = dict.fromkeys(sorted(part for expert in experts for part in expert.bytes_by_part))
    key = {part: PART_COLOURS.get(part, SHARED) for part in parts}
    names = [_short(expert.name) for expert in experts]
    left = 0.35 + 0.1 * max(map(len, names))
    figure = _figure(title, 1.4 + 0.32 * len(experts), left, 1.7, key)
    axes, rows = figure.add_subplot(xlabel="deltas, MB"), range(len(experts))
    starts = [0.0] * len(experts)
    for part, colour in key.items():
        sizes = [expert.bytes_by_part.get(part, 0) / 1e6 for expert in experts]
        bars = axes.barh(rows, sizes, left=starts, color=colour, height=0.7)
        starts = [start + size for start, size in zip(starts, sizes, strict=True)]
    shares = [f"{expert.bytes / report.model_bytes:.1%} of one model" for expert in experts]
    axes.bar_label(bars, shares, padding=4, fontsize="small")
    axes.set_yticks(rows, names)
    axes.xaxis.set_major_locator(MaxNLocator(5))
    axes.set(xlim=(0, 1.01 * max(starts)), ylim=(len(experts) - 0.5, -0.5))
    return figure


def mixes_figure(report: Report) -> Figure:
    """Chart each tuned topic's coefficients by expert and layer, under a line with its gain."""
    layers = max(1, len(report.layers))
    # A topic takes a row for its title, and one for each expert.
    rows: list[tuple[str, list[float]]] = []
    titles: dict[int, str] = {}
    for topic, entry in report.topics.items():
        if len(rows) < MOST_MIX_ROWS:
            found = entry.comparisons[0]
            titles[len(rows)] = (
                f"{_short(topic)}: {found.metric} gains {found.shown(found.gain, '+')}"
            )
            rows.append(("", [math.nan] * layers))
            for name in entry.means:
                values = entry.coefficients[name]
                by_layer = values[:layers] if isinstance(values, list) else [values] * layers
                rows.append((_short(name), by_layer))
    names, table = zip(*rows, strict=True)
    key = {"added": ROUTED, "subtracted": PART_COLOURS["mlp"]}
    left = 0.35 + 0.1 * max(map(len, names))
    figure = _figure("The mix of each topic", 1.3 + 0.3 * len(rows), left, 0.2, key)
    axes = figure.add_subplot(xlabel="layer")
    colours = LinearSegmentedColormap.from_list("mix", [key["subtracted"], "white", key["added"]])
    axes.imshow(table, colours, aspect="auto", vmin=-1.5, vmax=1.5, interpolation="nearest")
    for row, values in enumerate(table):
        if row in titles:
            axes.text(-0.5, row + 0.1, titles[row], va="center", fontweight="bold")
            continue
        start = 0
        for value, run in groupby(values):
            length = len(list(run))
            middle, start = start + (length - 1) / 2, start + length
            if length >= layers / 12:
                colour = "white" if value > DARK_FROM else "black"
                text = f"{value:.2f}"
                axes.text(middle, row, text, color=colour, ha="center", va="center", size="small")
    axes.set_yticks(range(len(rows)), names)
    axes.tick_params(left=False)
    axes.spines["left"].set_visible(False)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return figure
