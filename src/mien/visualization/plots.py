"""Matplotlib figures: the timeline of one result, and a study's rates over time."""

from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mien.core.errors import MienError
from mien.core.events import EVENT_TYPES, Events, get_event_type
from mien.core.signals import OPENNESS_NAMES, POSE_NAMES, get_plots
from mien.core.tracks import Tracks

if TYPE_CHECKING:
    import pandas as pd

MAX_FACES, MAX_LINES, MAX_EVENT_TYPES = 4, 10, 16
# Other panels show their signals' units.
AXIS_LABELS = {
    "eyes": "openness",
    "gaze": "gaze, degrees",
    "action_units": "0 to 1",
    "face": "0 to 1",
}
PANEL_HEIGHT_INCHES, EVENT_PANEL_RATIO = 1.6, 1.8
MAX_LEGEND_ROWS = 5


def plot_timeline(
    tracks: Tracks, events: Events, start: float | None, end: float | None, face_id: int | None
) -> Figure:
    """Plot the events above the curves, for `face_id` or for the faces tracked longest."""
    from matplotlib import pyplot as plt

    face_ids = _select_faces(tracks, face_id)
    curve_names = (name for name, values in tracks.curves.items() if not np.isnan(values).all())
    measured_names = {*POSE_NAMES, *OPENNESS_NAMES, *curve_names}
    plots = (plot for name, plot in get_plots().items() if name in measured_names)
    panels = list(dict.fromkeys(plot.panel for plot in plots))
    row_count = len(face_ids) * (1 + len(panels))
    size = 11, PANEL_HEIGHT_INCHES * row_count
    ratios = [EVENT_PANEL_RATIO, *[1] * len(panels)] * len(face_ids)
    figure, axes = plt.subplots(
        row_count, sharex=True, figsize=size, height_ratios=ratios, layout="constrained"
    )
    axes_by_face = zip(face_ids, axes.reshape(len(face_ids), -1), strict=True)
    for plotted_id, (event_axis, *curve_axes) in axes_by_face:
        name = tracks.people[plotted_id].name if plotted_id in tracks.people else None
        title = name or f"face {plotted_id}"
        event_axis.set_title(title if tracks.face_ids else "no face", loc="left", parse_math=False)
        _draw_events(event_axis, events.of_face(plotted_id))
        for axis, panel in zip(curve_axes, panels, strict=True):
            _draw_curves(axis, panel, tracks.of_face(plotted_id), float(tracks.time[-1]))
    axes[-1].set_xlabel("seconds")
    axes[-1].set_xlim(tracks.time[0], tracks.time[-1] + 1e-3)
    axes[-1].set_xlim(start, end)
    plt.close(figure)  # or a notebook would show it twice: as a value, and as an open figure
    return figure


def _select_faces(tracks: Tracks, face_id: int | None) -> list[int]:
    if face_id is None:
        ranking = sorted(tracks.face_ids, key=lambda key: -np.count_nonzero(tracks.face_id == key))
        return sorted(ranking[:MAX_FACES]) or [0]
    if face_id not in tracks.face_ids:
        raise MienError(f"there is no face {face_id}; the faces are {tracks.face_ids}")
    return [face_id]


def _draw_events(axis: Axes, events: Events) -> None:
    labels = list(dict.fromkeys([*EVENT_TYPES, *(event.trial_type for event in events)]))
    for row, label in enumerate(labels):
        spans = [(event.onset, event.duration) for event in events.of_kind(label)]
        axis.broken_barh(spans, (row - 0.35, 0.7), color=get_event_type(label).color, linewidth=0.5)
    axis.set_yticks(range(len(labels)), labels, parse_math=False, fontsize="small")
    axis.set_ylim(len(labels) - 0.5, -0.5)


def _draw_curves(axis: Axes, panel: str, face: Tracks, end: float) -> None:
    """Break the lines between tracklets, and shade the gaps in which the face was not tracked."""
    breaks = np.flatnonzero(np.diff(face.stretch)) + 1
    time = np.insert(face.time, breaks, np.nan)
    for name, plot in get_plots().items():
        if plot.panel == panel:
            values = np.insert(face.curve(name), breaks, np.nan)
            axis.plot(time, values, color=plot.color, linewidth=1, label=name)
            axis.set_ylabel(AXIS_LABELS.get(panel, plot.units))
    gap_starts = np.r_[0, face.time[breaks - 1], face.time[-1:]]
    gap_ends = np.r_[face.time[:1], face.time[breaks], end]
    gaps = list(zip(gap_starts, gap_ends - gap_starts, strict=True))
    full_height = axis.get_xaxis_transform()
    axis.broken_barh(gaps, (0, 1), transform=full_height, color="0.9", linewidth=0, zorder=0)
    column_count = -(-len(axis.lines) // MAX_LEGEND_ROWS)
    axis.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, ncols=column_count)


def plot_rates(table: pd.DataFrame) -> Figure:
    """Draw the table of `mien.rates`: one panel per event type, and one line per person.

    Faint lines are single recordings. A bold line pools the windows that share a name.
    """
    totals = table.groupby("trial_type", sort=False)["count"].sum()
    event_types = totals[totals > 0].index[:MAX_EVENT_TYPES]
    if event_types.empty:
        raise MienError("there are no events to draw")
    table = table.assign(line=table.person, middle=(table.start + table.end) / 2)
    if "role" in table:
        table["line"] += ", " + table.role
    if table.line.nunique() > MAX_LINES:
        table["line"] = table.get("role", "everyone")
    colors = {line: f"C{number}" for number, line in enumerate(table.line.unique())}
    figure = Figure(figsize=(9, 1 + 1.5 * len(event_types)), layout="constrained")
    axes = figure.subplots(len(event_types), sharex=True, squeeze=False)[:, 0]
    for axis, event_type in zip(axes, event_types, strict=True):
        for line, rows in table[table.trial_type == event_type].groupby("line", sort=False):
            _draw_line(axis, rows, colors[line], str(line))
        axis.set_title(event_type, loc="left", fontsize="medium", parse_math=False)
        axis.set_ylabel("per minute")
        axis.set_ylim(0, 1.1 * axis.get_ylim()[1])
        axis.spines[["top", "right"]].set_visible(False)
    axes[-1].set_xlabel("seconds")
    midpoints = table.groupby("window").middle.mean()
    if len(midpoints) <= MAX_LINES and not midpoints.index.str.isdigit().all():
        labels = [f"{name}\n{middle:.0f}" for name, middle in midpoints.items()]
        axes[-1].set_xticks(midpoints, labels, parse_math=False)
    legend = figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right upper")
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def _draw_line(axis: Axes, rows: pd.DataFrame, color: str, label: str) -> None:
    recordings = rows.sort_values("middle").groupby(["input", "face_id"])
    if len(recordings) > 1:
        for _, face in recordings:
            axis.plot(face.middle, face.per_minute, ".-", color=color, alpha=0.25, linewidth=0.7)
    aggregations = {"middle": "mean", "count": "sum", "seconds_observed": "sum"}
    pooled = rows.groupby("window").agg(aggregations).sort_values("middle")
    seconds = pooled.seconds_observed.where(pooled.seconds_observed > 0)
    per_minute = 60 * pooled["count"].astype(float) / seconds
    axis.plot(pooled.middle, per_minute, "o-", color=color, markersize=4, label=label)


def plot_responses(
    edges: np.ndarray, totals: dict[str, np.ndarray], leader_kind: str, follower_kind: str
) -> Figure:
    """Draw the follower's rate around the leader's onsets. `totals` are counts and seconds."""
    totals = {name: values for name, values in totals.items() if values[1].any()}
    if not totals:
        raise MienError("there are no events to draw")
    if len(totals) > MAX_LINES:
        totals = {"everyone": np.sum(list(totals.values()), 0)}
    figure = Figure(figsize=(8, 4), layout="constrained")
    axis = figure.subplots()
    for name, (counts, seconds) in totals.items():
        rate = 60 * counts / np.where(seconds > 0, seconds, np.nan)
        axis.stairs(rate, edges, baseline=None, label=name, linewidth=1.5)
    axis.axvline(0, color="0.6", linewidth=1, zorder=0)
    axis.set_xlabel(f"seconds from the onset of the leader's {leader_kind}", parse_math=False)
    axis.set_ylabel(f"follower's {follower_kind} onsets per minute", parse_math=False)
    axis.spines[["top", "right"]].set_visible(False)
    for text in figure.legend(loc="outside right upper").get_texts():
        text.set_parse_math(False)
    return figure
