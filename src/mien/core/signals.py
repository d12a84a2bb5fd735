"""The registry of signals: the numbers that are measured for each frame and face.

To add a signal, add a row to `SIGNALS`, and have the landmark backend put its value in
`Face.signals`. Tracks, storage, exposure, exports, live records, the pages, shared data sets and
`teach` all read this table.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple

POSE_NAMES = "pitch", "yaw", "roll"
OPENNESS_NAMES = "openness_left", "openness_right"
GAZE_NAMES = "gaze_pitch", "gaze_yaw"
# The action units that a landmark backend can measure. Each of `BILATERAL_UNITS` is the mean of
# the person's left and right side.
ACTION_UNITS = "au01", "au02", "au04", "au05", "au12", "au25", "au26"
BILATERAL_UNITS = {unit: (f"{unit}_left", f"{unit}_right") for unit in ("au02", "au04", "au12")}
ACTION_UNIT_NAMES = tuple(
    name for unit in ACTION_UNITS for name in (unit, *BILATERAL_UNITS.get(unit, ()))
)
# OpenFace has an intensity and a presence of each of these, and only the presence of AU28.
OPENFACE_UNITS = tuple(
    f"au{number:02}" for number in (1, 2, 4, 5, 6, 7, 9, 10, 12, 14, 15, 17, 20, 23, 25, 26, 45)
)
OPENFACE_GAZE_NAMES = "gaze_angle_x", "gaze_angle_y"  # radians from the camera's axis
UNIT_FEATURE_SCALE = 10.0
# Observed where the direction of the gaze or the head is known; where another face is in view as
# well; and where the direction of the lens is known as well.
LOOK_REGIONS = "gaze", "partner", "camera"


class Plot(NamedTuple):
    """How a signal is drawn. Signals with the same `panel` share their axes."""

    panel: str
    units: str
    minimum: float
    maximum: float
    color: str


class Signal(NamedTuple):
    """One column of `tracks.csv`.

    Attributes
    ----------
    name : str
        The column name, and the key in `Tracks.curves` and `Face.signals`.
    plot : Plot or None
        How the pages, plots and ELAN draw it. With None, they omit it.
    source : {"face", "audio", "import"}
        A "face" signal is a column of every tracked video, and is NaN where it was not measured.
        An "audio" signal exists only if there is sound, and `mien share` omits it. An "import"
        signal exists only if the imported table has it.
    exposure : str or None
        The face region that counts as observed wherever this signal is not NaN. An event type
        names the region whose observed time is the denominator of its rate.
    feature_scale : float or None
        If set, `mien teach` learns from the signal, multiplied by this. Choose it so that a just
        noticeable change is about 1.
    openface_column : str or None
        The column in OpenFace tables, for both import and export.
    openface_scale : float
        OpenFace's value divided by mien's.
    """

    name: str
    plot: Plot | None = None
    source: Literal["face", "audio", "import"] = "face"
    exposure: str | None = None
    feature_scale: float | None = None
    openface_column: str | None = None
    openface_scale: float = 1.0


def _define_action_units() -> Iterator[Signal]:
    """Yield the intensities, and the presences that only an OpenFace table has."""
    for unit in OPENFACE_UNITS:
        is_measured = unit in ACTION_UNITS
        yield Signal(
            unit,
            Plot("action_units", "of the maximum", 0, 1, _UNIT_COLORS[unit])
            if is_measured
            else None,
            "face" if is_measured else "import",
            feature_scale=UNIT_FEATURE_SCALE,
            openface_column=f"{unit.upper()}_r",
            openface_scale=5,
        )
        for name in BILATERAL_UNITS.get(unit, ()):
            yield Signal(name, feature_scale=UNIT_FEATURE_SCALE)
    for unit in sorted([*OPENFACE_UNITS, "au28"]):
        scale = None if unit in OPENFACE_UNITS else UNIT_FEATURE_SCALE
        column = f"{unit.upper()}_c"
        yield Signal(f"{unit}_present", None, "import", feature_scale=scale, openface_column=column)


_UNIT_COLORS = {
    **{"au01": "#1f77b4", "au02": "#ff7f0e", "au04": "#9467bd", "au05": "#17becf"},
    **{"au12": "#d62728", "au25": "#e377c2", "au26": "#2ca02c"},
}
_ROWS = (
    Signal("pitch", Plot("head", "degrees", -40, 40, "#e08214")),
    Signal("yaw", Plot("head", "degrees", -60, 60, "#1b9e77")),
    Signal("roll", Plot("head", "degrees", -40, 40, "#c9509e")),
    Signal("openness_left", Plot("eyes", "of the usual opening", 0, 1.5, "#2b8cde")),
    Signal("openness_right", Plot("eyes", "of the usual opening", 0, 1.5, "#9ccbf0")),
    Signal("aperture_left"),
    Signal("aperture_right"),
    Signal("smile", Plot("face", "of a full smile", 0, 1, "#e8677a")),
    Signal("brow_raise", Plot("face", "of a full raise", 0, 1, "#a0693c"), exposure="brows"),
    Signal("mouth_open", Plot("face", "of a wide-open mouth", 0, 1, "#3aa6b9"), exposure="mouth"),
    Signal("camera_roll"),
    Signal("gaze_pitch", Plot("gaze", "degrees", -40, 40, "#e08214"), feature_scale=0.5),
    Signal("gaze_yaw", Plot("gaze", "degrees", -60, 60, "#1b9e77"), feature_scale=0.5),
    Signal("eye_closure"),  # the probability that the lids are closed, not lowered with the gaze
    Signal(
        "frown",
        Plot("face", "of a full frown", 0, 1, "#9d7fd6"),
        exposure="frown",
        feature_scale=10,
    ),
    *_define_action_units(),
    *(Signal(name, source="import", openface_column=name) for name in OPENFACE_GAZE_NAMES),
    Signal("loudness", source="audio"),
    Signal("voicing", source="audio"),
    Signal("speech_probability", source="audio"),
)
SIGNALS = {signal.name: signal for signal in _ROWS}


def list_curve_names(*sources: str) -> list[str]:
    """Return the signals that `Tracks.curves` can hold: all, or only those from `sources`."""
    names = (name for name in SIGNALS if name not in POSE_NAMES + OPENNESS_NAMES)
    return [name for name in names if not sources or SIGNALS[name].source in sources]


def get_plots() -> dict[str, Plot]:
    """Return the plotted signals by name, in drawing order.

    The "face" panel is last, because the pages draw every event type that has no panel of its own
    above the last panel.
    """
    plots = [(name, signal.plot) for name, signal in SIGNALS.items() if signal.plot]
    return dict(sorted(plots, key=lambda item: item[1].panel == "face"))


def list_regions() -> list[str]:
    """Return the face regions whose observed time is measured."""
    regions = filter(None, (signal.exposure for signal in SIGNALS.values()))
    return list(dict.fromkeys(["face", "head", "eyes", *regions, *LOOK_REGIONS]))


def get_openface_signals() -> dict[str, Signal]:
    """Return the signals that OpenFace tables hold, by OpenFace's column name."""
    return {signal.openface_column: signal for signal in SIGNALS.values() if signal.openface_column}
