"""Write `report.html`, a single file that plays the video with its results.

`mien review` serves the same page with the editing modules added. Encoding the tracks reads every
landmark, which is slow for long recordings, so the encoded lines of the previous `report.html`
are reused while the tracks are unchanged.
"""

import base64
import hashlib
import html
import json
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

import msgspec
import numpy as np

from mien.core import ibug
from mien.core.events import EVENT_TYPES, Events, describe_event, get_event_type
from mien.core.intervals import Interval
from mien.core.points import BLOCK_ROWS
from mien.core.signals import Plot, get_plots
from mien.core.summary import FaceSummary, Summary
from mien.core.tracks import Tracks
from mien.io.files import get_relative_url

ASSET_DIRECTORY = Path(__file__).parent / "assets"
REPORT_FILE = "report.html"
PLAYABLE_FILE = "playable.mp4"
VIDEO_LINK_FILE = "report-video.js"  # holds the path to the video, so that the report does not

_SECURITY_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline' 'self' data: file:; "
    "style-src 'unsafe-inline'; img-src data:; media-src 'self' file: blob:"
)

FORMAT_VERSION = 1
NAN_SENTINEL = -(2**29)  # encodes NaN as an integer
TIME_STEP, CURVE_STEP = 0.001, 0.01

_INDEX_LINE = re.compile(r'<script type="text/plain" id="index">([^<]*)</script>\n')
_DATA_LINE = re.compile(r'<script type="text/plain"(?: data-\w+="\w+")+>[A-Za-z0-9+/=]*</script>\n')


def write_report(
    track_lines: Iterable[str],
    events: Events,
    summary: Summary,
    video: Path | None,
    path: Path,
    output_directory: Path,
    checked: Sequence[Interval] = (),
) -> None:
    """Write the page to `path`, and `VIDEO_LINK_FILE` beside it.

    The link to `video` is relative to `output_directory`. The page names only the video's file.
    """
    urls = [PLAYABLE_FILE] if video else []
    linked_urls = [*urls]
    if video and summary.is_on_player_clock:
        urls.append("./" + quote(video.name, errors="replace"))
        linked_urls = [PLAYABLE_FILE, get_relative_url(video, output_directory), urls[-1]]
    path.with_name(VIDEO_LINK_FILE).write_text(_render_video_link(summary, linked_urls), "utf-8")
    metadata = describe_page(summary, urls)
    metadata["identity"] = {
        "digest": summary.input_digest,
        "byteCount": summary.input_bytes or None,
        "isOnPlayerClock": summary.is_on_player_clock,
        "copyComment": format_copy_comment(summary),
    }
    coding = describe_coding(summary, events, checked)
    metadata["coding"] = coding | {"events": [describe_event(event) for event in events]}
    with path.open("w", encoding="utf-8", errors="replace", newline="\n") as file:
        file.writelines(render_page(summary.input, _render_head(), metadata, track_lines))


def format_copy_comment(summary: Summary) -> str:
    """Return the metadata by which the report recognizes this recording's `PLAYABLE_FILE`."""
    return f"mien copy {summary.recording_key}"


def render_page(
    title: str, head: str, metadata: dict[str, object], track_lines: Iterable[str]
) -> Iterator[str]:
    """Yield a recording's page. `head` is the HTML that loads its style and its modules."""
    header, footer = (ASSET_DIRECTORY / "page.html").read_text("utf-8").split("<!-- data -->\n")
    yield header.replace("<!-- head -->", head).replace("<!-- title -->", html.escape(title))
    yield render_json("facts", metadata)
    yield from track_lines
    yield footer


def describe_page(summary: Summary, video_urls: list[str]) -> dict[str, object]:
    """Return the page data that no edit changes. The page plays the first URL that it can."""
    return {
        "recording": describe_recording(summary),
        "key": summary.recording_key,
        "videos": video_urls,
        "curves": [_describe_plot(name, plot) for name, plot in get_plots().items()],
    }


def describe_recording(summary: Summary) -> dict[str, object]:
    """Return the part of `summary` that is sent to a page. The rest may contain paths."""
    extent = {"start": summary.start, "end": summary.end, "frames": summary.frames}
    size = {"width": summary.width, "height": summary.height}
    return {"input": summary.input, **extent, **size, "warnings": summary.warnings}


def describe_person(face: FaceSummary) -> dict[str, object]:
    """Return the part of `face` that is sent to a page."""
    totals = {"seconds_seen": face.observed_seconds["face"], "perclos": face.perclos}
    return {"face_id": face.face_id, "person": face.person, **totals, "flags": face.flags}


def describe_intervals(intervals: Iterable[Interval]) -> list[list[float | None]]:
    """Return checked `intervals` in the page's format."""
    return [[interval.start, interval.end, interval.face_id] for interval in intervals]


def _describe_plot(name: str, plot: Plot) -> dict[str, object]:
    axis = {"units": plot.units, "lowest": plot.minimum, "highest": plot.maximum}
    return {"name": name, "panel": plot.panel, **axis, "colour": plot.color}


def describe_coding(
    summary: Summary, events: Events, checked: Sequence[Interval]
) -> dict[str, object]:
    """Return the people, the labels and the `checked` intervals in the page's format."""
    custom_labels = sorted({event.trial_type for event in events} - EVENT_TYPES.keys())
    return {
        "people": [describe_person(face) for face in summary.faces],
        "labels": describe_labels([*EVENT_TYPES, *custom_labels]),
        "checked": describe_intervals(checked),
    }


def describe_labels(labels: Iterable[str]) -> list[dict[str, str]]:
    """Return the description, color and face region of each label."""
    return [
        {"name": name, "description": description, "colour": color, "signal": region}
        for name, description, color, region, _ in map(get_event_type, labels)
    ]


def _render_video_link(summary: Summary, urls: list[str]) -> str:
    """Return a script that gives `urls` to the report of this input, and to no other report."""
    return (
        '{\nconst element = document.getElementById("facts");\n'
        "const data = JSON.parse(element.textContent);\n"
        f"if (data.recording.input === {json.dumps(summary.input)}) "
        f"data.videos = {json.dumps(urls)};\n"
        "element.textContent = JSON.stringify(data);\n}\n"
    )


def _render_head() -> str:
    """Inline the modules in an import map, because a `file:` page cannot import files."""
    imports = {}
    for module in sorted(ASSET_DIRECTORY.glob("*.js")):
        code = module.read_bytes().replace(b' from "./', b' from "mien/')
        encoded = base64.b64encode(code).decode()
        imports[f"mien/{module.name}"] = f"data:text/javascript;base64,{encoded}"
    styles = [(ASSET_DIRECTORY / name).read_text("utf-8") for name in ("base.css", "page.css")]
    return (
        f'<meta http-equiv="Content-Security-Policy" content="{_SECURITY_POLICY}">\n'
        f"<style>\n{''.join(styles)}</style>\n"
        f'<script type="importmap">{json.dumps({"imports": imports})}</script>\n'
        f'<script defer src="{VIDEO_LINK_FILE}"></script>\n'
        '<script type="module">import "mien/report.js";</script>'
    )


def render_json(name: str, value: object) -> str:
    """Return a line of HTML that holds `value` as JSON. No text inside can end the element."""
    text = json.dumps(value, separators=(",", ":")).replace("<", "\\u003c")
    return f'<script type="text/plain" id="{name}">{text}</script>\n'


def compute_tracks_key(summary: Summary) -> str:
    """Return a cache key that changes with the tracks, but not with the events or names."""
    settings = msgspec.to_builtins(summary.settings)
    analysis = [summary.input_digest, summary.began, settings, summary.frames, summary.end]
    faces = [
        [face.face_id, face.observed_seconds["face"], face.usual_x, face.usual_y]
        for face in summary.faces
    ]
    text = json.dumps([FORMAT_VERSION, summary.mien_version, analysis, faces], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def encode_tracks(tracks: Tracks, summary: Summary) -> Iterator[str]:
    """Yield HTML lines: the index, then each face's curves, and its landmarks in blocks."""
    point_step = _compute_point_step(tracks)
    index = {
        "stamp": compute_tracks_key(summary),
        "unknown": NAN_SENTINEL,
        "timeStep": TIME_STEP,
        "curveStep": CURVE_STEP,
        "pointStep": point_step,
        "pointCount": tracks.point_count,
        "contours": get_contours(tracks.point_count),
    }
    yield render_json("index", index)
    for face_id in tracks.face_ids:
        rows = np.flatnonzero(tracks.face_id == face_id)
        yield from _encode_curves(tracks, face_id, rows)
        if tracks.point_count:
            yield from _encode_points(tracks, face_id, rows, point_step)


def read_encoded_tracks(path: Path, summary: Summary) -> list[str] | None:
    """Return the lines of `encode_tracks` in the report at `path`, if their key matches `summary`.

    No other content of the file is reused.
    """
    with suppress(OSError, ValueError, LookupError, TypeError), path.open(encoding="utf-8") as file:
        lines = [line for line in file if _DATA_LINE.fullmatch(line) or _INDEX_LINE.fullmatch(line)]
        index = _INDEX_LINE.fullmatch(lines[0])
        if index and json.loads(index[1])["stamp"] == compute_tracks_key(summary):
            return lines
    return None


def get_contours(point_count: int) -> list[list[int]]:
    """Return the polylines through the landmarks, as indices. Only the iBUG layout has any."""
    return [contour.tolist() for contour in ibug.CONTOURS if point_count == ibug.POINT_COUNT]


def _compute_point_step(tracks: Tracks) -> float:
    """Return the landmarks' quantization step in pixels: 1/600 of a face, which is invisible."""
    sizes = tracks.place[:, 2][np.isfinite(tracks.place[:, 2])]
    return max(round(float(np.median(sizes)) / 600, 2), 0.1) if len(sizes) else 1.0


def _encode_curves(tracks: Tracks, face_id: int, rows: np.ndarray) -> Iterator[str]:
    yield _render_block(face_id, "curve", "time", tracks.time[rows, None], TIME_STEP)
    starts = np.diff(tracks.stretch[rows], prepend=-2) != 0
    yield _render_block(face_id, "curve", "starts", starts[:, None], CURVE_STEP)
    for name in get_plots():
        values = tracks.curve(name)[rows]
        if not np.isnan(values).all():
            yield _render_block(face_id, "curve", name, values[:, None], CURVE_STEP)


def _encode_points(tracks: Tracks, face_id: int, rows: np.ndarray, step: float) -> Iterator[str]:
    first_row = 0
    for block in np.split(rows, np.flatnonzero(np.diff(rows // BLOCK_ROWS)) + 1):
        points = tracks.point_rows[block].load_points().reshape(len(block), -1)
        yield _render_block(face_id, "first", first_row, points, step)
        first_row += len(block)


def _render_block(face_id: int, key: str, name: str | int, values: np.ndarray, step: float) -> str:
    """Return an HTML line with `values`, of shape (row_count, column_count), in base64.

    They are quantized by `step`, delta- and zigzag-encoded, split into byte planes and deflated.
    """
    steps = np.nan_to_num(np.rint(values / step), nan=NAN_SENTINEL)
    quantized = steps.clip(NAN_SENTINEL, -NAN_SENTINEL).astype(np.int32)
    deltas = np.diff(quantized, axis=0, prepend=np.int32(0))
    zigzag = ((deltas << 1) ^ (deltas >> 31)).astype("<i4")
    planes = zigzag.reshape(-1, 1).view(np.uint8).T
    deflater = zlib.compressobj(1, strategy=zlib.Z_RLE)
    text = base64.b64encode(deflater.compress(planes.tobytes()) + deflater.flush()).decode()
    return f'<script type="text/plain" data-face="{face_id}" data-{key}="{name}">{text}</script>\n'
