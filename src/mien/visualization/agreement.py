"""The figure of `mien compare --plot`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mien.core.events import get_event_type
from mien.visualization.plots import MAX_EVENT_TYPES

if TYPE_CHECKING:
    import pandas as pd

COLUMN_COUNT = 3


def plot_agreement(
    scores: pd.DataFrame,
    confusion: pd.DataFrame,
    rates: Sequence[tuple[str, str, str, float, float]],
) -> Figure:
    """Draw F1, the confusion matrix, and a Bland-Altman panel per event type.

    The arguments are `table`, `confusion` and `rates` of an `Agreement`.
    """
    event_types = list(dict.fromkeys(row[2] for row in rates))[:MAX_EVENT_TYPES]
    row_count = -(-len(event_types) // COLUMN_COUNT)
    figure = Figure(figsize=(10, 4 + 2.5 * row_count), layout="constrained")
    grid = figure.add_gridspec(2, 1, height_ratios=[4, 2.5 * row_count + 0.01])
    top, bottom = map(figure.add_subfigure, (grid[0], grid[1]))
    f1_axis, confusion_axis = top.subplots(1, 2)
    rows = np.arange(len(scores))
    f1_axis.hlines(rows, scores.f1_low, scores.f1_high, color="0.4")
    f1_axis.plot(scores.f1, rows, "o", color="black", clip_on=False)
    f1_axis.set_yticks(rows, scores.index, parse_math=False)
    f1_axis.set(xlim=(0, 1), ylim=(len(rows) - 0.5, -0.5), xlabel="F1, with its 95% interval")
    f1_axis.spines[["top", "right"]].set_visible(False)
    _draw_confusion(confusion_axis, confusion)
    for index, name in enumerate(event_types, 1):
        axis = bottom.add_subplot(row_count, COLUMN_COUNT, index)
        coded, found = np.array([row[3:] for row in rates if row[2] == name]).T
        axis.plot(
            (coded + found) / 2, found - coded, "o", color=get_event_type(name).color, alpha=0.6
        )
        for column, style in (("rate_bias", "-"), ("loa_low", "--"), ("loa_high", "--")):
            axis.axhline(scores[column][name], color="0.4", linestyle=style, linewidth=1)
        axis.set_title(name, loc="left", fontsize="medium", parse_math=False)
        axis.set(xlabel="mean rate per minute", ylabel="found minus coded")
        axis.spines[["top", "right"]].set_visible(False)
    return figure


def _draw_confusion(axis: Axes, confusion: pd.DataFrame) -> None:
    counts, ticks = confusion.to_numpy(), range(len(confusion))
    axis.imshow(counts, cmap="Blues", vmin=0, vmax=1.6 * max(counts.max(), 1), aspect="auto")
    for row, column in zip(*counts.nonzero(), strict=True):
        axis.text(column, row, str(counts[row, column]), ha="center", va="center")
    axis.set_xticks(ticks, confusion.columns, parse_math=False, rotation=45, ha="right")
    axis.set_yticks(ticks, confusion.index, parse_math=False)
    axis.set(xlabel="found", ylabel="coded")
