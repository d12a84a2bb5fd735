"""Read the fixtures in `release_0_2/` through the public API, as JSON-compatible values.

`release_0_2/expected.json.xz` holds what these functions returned under release 0.2.0 (commit
9c8b63a). Never regenerate it or the fixtures. The keys that the functions return are keys of that
file, so they must not change.
"""

import json
import lzma
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

import mien
from mien import appearance
from mien.media.frame import Frame
from mien.subspace import Eigentracker, update

FIXTURE_DIRECTORY = Path(__file__).with_name("release_0_2")
DEFAULT_TOLERANCE = 1e-3
LANDMARK_ROW_STEP = 20
FRAME_RATE = 15
FACE_BOX = 45, 30, 66, 72
CODER_LABELS = "looks down", "brows together", "Nicken"


@cache
def load_expected_contents():
    return json.loads(lzma.decompress((FIXTURE_DIRECTORY / "expected.json.xz").read_bytes()))


def load_input(name):
    with np.load(FIXTURE_DIRECTORY / "inputs.npz") as inputs:
        return inputs[name]


def find_differences(actual, expected, tolerance=DEFAULT_TOLERANCE, path="contents"):
    """Yield a message for each value in `expected` that `actual` lacks or holds differently.

    A mapping in `actual` may have additional keys, since a later release may add columns.
    """
    if isinstance(expected, dict) and isinstance(actual, dict):
        for key, value in expected.items():
            if key in actual:
                yield from find_differences(actual[key], value, tolerance, f"{path}.{key}")
            else:
                yield f"{path}.{key}: missing"
    elif isinstance(expected, list) and isinstance(actual, list | tuple):
        if len(actual) != len(expected):
            yield f"{path}: {len(actual)} items, expected {len(expected)}"
            return
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            yield from find_differences(*pair, tolerance, f"{path}[{index}]")
    elif actual != expected and not is_close(actual, expected, tolerance):
        yield f"{path}: {actual!r}, expected {expected!r}"


def is_close(actual, expected, tolerance):
    is_numeric = isinstance(expected, float) and isinstance(actual, int | float)
    return is_numeric and abs(actual - expected) <= tolerance


def assert_contents_match(actual, expected, tolerance=DEFAULT_TOLERANCE):
    differences = list(find_differences(actual, expected, tolerance))
    assert not differences, "\n".join([f"{len(differences)} differences:", *differences[:20]])


def convert_array(array):
    """Return nested lists of floats, with None for NaN."""
    array = np.asarray(array, float)
    return np.where(np.isnan(array), None, array.round(5)).tolist()


def convert_table(table):
    """Return a list of values for each column but the message texts, with None if missing."""
    return {
        name: [None if pd.isna(value) else value for value in column.tolist()]
        for name, column in table.drop(columns="flags", errors="ignore").round(5).items()
    }


def convert_intervals(intervals):
    return [[interval.start, interval.end, interval.face_id] for interval in intervals]


def read_annotations(directory):
    """Return everything in a result that an edit on the review page can change."""
    result = mien.load(directory)
    return {
        "events": convert_table(result.events.table),
        "rejected": convert_table(result.rejected.table),
        "checked": convert_intervals(result.checked),
        "people": convert_table(result.faces[["face_id", "person", "seconds_seen"]]),
        "coders": [
            {
                "name": name,
                "events": convert_table(coding.events.table),
                "checked": convert_intervals(coding.checked),
            }
            for name, coding in sorted(result.coders.items())
        ],
    }


def read_result(directory):
    """Return the annotations, detections, tracks and summary of a result."""
    result = mien.load(directory)
    tracks = result.tracks
    return read_annotations(directory) | {
        "found": convert_table(result.found.table),
        "tracks": convert_table(tracks.table.filter(regex=r"^(?![xy]_\d)")),
        "stretch_lengths": [len(rows) for rows in tracks.stretch_rows()],
        "sampled_points": convert_array(tracks.points[::LANDMARK_ROW_STEP]),
        "point_centroids": convert_array(tracks.points.mean(1)),
        "parts": {
            name: list(getattr(tracks.parts, name))
            for name in ("left_eye", "right_eye", "nose_tip", "mirror")
        },
        "faces": convert_table(result.faces),
        "summary": read_summary(result),
        "source": result.source.name,
        "has_video": bool(result.video and result.video.is_file()),
    }


def read_summary(result):
    """Return the summary without its cache keys, and with counts in place of message texts."""
    summary = json.loads(json.dumps(result.summary))
    summary.pop("stages", None)
    summary["warnings"] = len(summary["warnings"])
    for face in summary["faces"]:
        face["flags"] = len(face["flags"])
    return summary


def read_history(directory):
    return [
        {"number": version.number, "time": version.time.isoformat(), "reason": version.reason}
        for version in mien.history(directory)
    ]


def read_study_tables(directory):
    """Return the rates, and the agreement within the checked intervals."""
    return {
        "rates": convert_table(mien.rates(directory, every=5)),
        "mien_first": convert_table(mien.compare_coders(directory, ("mien", "first")).table),
        "first_ana": convert_table(mien.compare_coders(directory, ("first", "Ana")).table),
    }


def read_shared_set(directory):
    """Return the tables of a shared set, and the key beside it."""
    paths = {
        "events": directory / "recording1/events.tsv",
        "people": directory / "people.tsv",
        "key": directory.with_name(f"{directory.name}-key.tsv"),
    }
    tables = {name: pd.read_csv(path, sep="\t") for name, path in paths.items()}
    tables["curves"] = pd.read_csv(directory / "recording1/curves.csv")
    return {name: convert_table(table) for name, table in tables.items()}


def run_coder(path):
    """Return the events of each taught label in fixed tracks that provide every curve."""
    curves = load_input("coder_curves").astype(float)
    tracks = mien.Tracks.from_arrays(
        time=np.arange(len(curves)) / FRAME_RATE,
        pose=curves[:, :3],
        openness=curves[:, 3],
        smile=curves[:, 4],
        brow_raise=curves[:, 5],
        mouth_open=curves[:, 6],
        points=load_input("coder_points").astype(float),
    )
    events = mien.find_events(tracks, coder=path)
    return {
        label: convert_table(events.of_kind(label).table[["onset", "duration", "score"]])
        for label in CODER_LABELS
    }


def run_shape_model(path, feature):
    """Return the face that a shape model fits to each fixed image, without a face detector."""
    faces = [
        mien.find_faces(rgb, "asm", path, FACE_BOX, feature)[0] for rgb in load_input("face_images")
    ]
    return {
        "points": convert_array([face.points for face in faces]),
        "readings": {
            "confidence": convert_array([face.confidence for face in faces]),
            "openness": convert_array([face.openness for face in faces]),
            "view": [face.view for face in faces],
        },
    }


def read_subspace(model):
    """Return the attributes of a subspace, and its reconstruction of fixed coefficients."""
    coefficients = [np.cos(np.arange(2 * rank)).reshape(2, rank) for rank in model.ranks]
    setting_names = (
        *("motion", "rank", "energy", "start", "starts", "seed", "motion_dynamics"),
        *("appearance_dynamics", "outlier_deviations", "model_pixels"),
    )
    return {
        "shape": list(model.shape),
        "ranks": list(model.ranks),
        "count": model.count,
        "settings": {name: getattr(model.settings, name) for name in setting_names},
        "masks": convert_array(model.masks),
        "scale": convert_array(model.scale),
        "usual_agreements": convert_array(model.usual_agreements),
        "variances": [convert_array(region.variances) for region in model.regions],
        "total_variances": convert_array([region.total_variance for region in model.regions]),
        "reconstruction": convert_array(model.reconstruct(coefficients)),
    }


def run_subspace(model):
    """Return the alignment of fixed images to a subspace, and the size of the updated subspace."""
    images = load_input("subspace_images")
    alignment = Eigentracker(model).fit(images)
    return {
        "transforms": convert_array(alignment.transforms),
        "errors": convert_array(alignment.errors),
        "matched": alignment.matched.tolist(),
        "updated_count": update(model, images).model.count,
    }


def read_appearance_model(model):
    """Return the attributes of an appearance model, and its rendering of fixed coefficients."""
    coefficient_count = max(part.stop for part in model.parts.values())
    coefficients = np.cos(np.arange(coefficient_count))
    coefficients[:3] *= 0.1  # the color gains
    return {
        "fingerprint": model.fingerprint.hex(),
        "ranks": model.ranks,
        "parts": {name: [part.start, part.stop] for name, part in model.parts.items()},
        "rendering": convert_array(model.draw(coefficients)[::2, ::2]),
    }


def run_appearance_model(model):
    """Return the fit of an appearance model to a fixed image."""
    follower = appearance.follower(model)
    rgb = load_input("face_images")[0]
    fit = follower.step(Frame.from_rgb(rgb, 0, 0.0)).fit
    return {"agreement": float(fit.agreement), "error": float(fit.errors[0])}


def read_clip(clip, model):
    """Return the header of a clip, and the time and parameters of each frame."""
    stream = clip.stream
    return {
        "fingerprint": clip.fingerprint.hex(),
        "stream": [stream.width, stream.height, stream.frame_microseconds, stream.quality],
        "frames": [
            {"time": time, "parameters": parameters and convert_parameters(parameters)}
            for time, parameters in clip.frames(model)
        ],
    }


def convert_parameters(parameters):
    names = "transform", "bend", "coefficients"
    return {name: convert_array(getattr(parameters, name)) for name in names}


def render_clip(clip, model):
    """Return every 25th decoded frame of a clip, at half its size."""
    painter = appearance.Painter(model, (clip.stream.height, clip.stream.width))
    frames = list(clip.frames(model))[::25]
    return np.array([painter.paint(parameters)[::2, ::2] for _, parameters in frames])
