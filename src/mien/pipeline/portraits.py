"""Name a recording's faces by their similarity to a reference image of each person."""

from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path

import numpy as np

from mien.core.errors import MienError
from mien.core.settings import Settings, check_names, is_table
from mien.core.tracks import Tracks
from mien.face.detection import convert_to_luma, create_backend, find_faces
from mien.identity.features import compute_face_descriptor
from mien.identity.people import attach_people
from mien.media.image_series import list_portraits
from mien.media.images import read_image
from mien.media.sources import open_video
from mien.media.video import Video

SAMPLE_COUNT = 8  # frames for each face: the most frontal one of each part of its track
# A match needs this cosine similarity, and this margin over the face's other names and over
# other faces that are in view at the same time.
MIN_SIMILARITY, MIN_MARGIN = 0.65, 0.1
MIN_LISTED_SIMILARITY = 0.4  # suffices if `names` lists exactly as many people as there are faces
MIN_SIZE_RATIO = 1.5  # of a portrait's largest face to any other in it


def load_portraits(source: Path, settings: Settings) -> dict[str, np.ndarray]:
    """Return the mean face descriptor of each name: of `settings.names`, or by default of all."""
    directory = Path(str(settings.portraits))
    if is_table(source):
        raise MienError(f"{source}: is a table, so it has no images to compare with --portraits")
    if not (paths := list_portraits(directory)):
        raise MienError(f"{directory}: is not a directory with images such as Ada.jpg")
    if missing := [name for name in settings.names if name not in paths]:
        raise MienError(f"{directory}: has no image of {missing[0]}, such as {missing[0]}.jpg")
    descriptors = {}
    for name in settings.names or paths:
        check_names([name])
        samples = [_describe_portrait(path, path.stat().st_mtime_ns) for path in paths[name]]
        descriptors[name] = _average_descriptors(samples)
    return descriptors


def assign_portrait_names(
    tracks: Tracks, source: Path, settings: Settings
) -> tuple[Tracks, str | None]:
    """Name each face that clearly matches one portrait. The warning lists the other faces."""
    portraits = load_portraits(source, settings)
    if not (faces := _describe_faces(tracks, source, settings)):
        return attach_people(tracks, {}), None
    similarities = np.array([*faces.values()]) @ np.array([*portraits.values()]).T
    frames = [tracks.frame[tracks.face_id == face_id] for face_id in faces]
    min_similarity = MIN_LISTED_SIMILARITY if len(settings.names) == len(faces) else MIN_SIMILARITY
    names = {}
    for column, name in enumerate(portraits):
        scores = similarities[:, column]
        # Several ids that are never concurrent may be one person. The longest gets the name.
        row, *others = sorted(
            np.flatnonzero(scores > scores.max() - MIN_MARGIN), key=lambda row: -len(frames[row])
        )
        rival = np.delete(similarities[row], column).max(initial=-1)
        is_contested = any(np.isin(frames[row], frames[other]).any() for other in others)
        if scores[row] >= max(min_similarity, rival + MIN_MARGIN) and not is_contested:
            names[list(faces)[row]] = name
    unnamed = ", ".join(str(face_id) for face_id in faces if face_id not in names)
    warning = f"no portrait clearly matches face(s) {unnamed}, so name them in mien review"
    return attach_people(tracks, names), warning if unnamed else None


@lru_cache(maxsize=4096)
def _describe_portrait(path: Path, modification_time: int) -> np.ndarray:
    """Return the descriptor of the image's one main face. `modification_time` is a cache key."""
    image = read_image(path)
    if image.dtype != np.uint8:
        image = (255 * (image / max(image.max(), 1e-9)).clip(0)).astype(np.uint8)
    backend = create_backend(Settings(), is_still_image=True)
    windows = [backend.compute_window(face.points) for face in find_faces(image)]
    max_width = max((window.width for window in windows), default=0)
    windows = [window for window in windows if window.width * MIN_SIZE_RATIO > max_width]
    if len(windows) != 1:
        raise MienError(f"{path}: a portrait must show one face, but it shows {len(windows)}")
    return compute_face_descriptor(convert_to_luma(image), windows[0])


def _describe_faces(tracks: Tracks, source: Path, settings: Settings) -> dict[int, np.ndarray]:
    """Return each face's mean descriptor over `SAMPLE_COUNT` frames of `source`."""
    frontality = np.nan_to_num(np.cos(np.radians(tracks.pose[:, :2])).prod(1), nan=1)
    quality, rows = frontality * tracks.confidence, list[int]()
    for face_id in tracks.face_ids:
        parts = np.array_split(np.flatnonzero(tracks.face_id == face_id), SAMPLE_COUNT)
        rows += [part[quality[part].argmax()] for part in parts if len(part)]
    backend, samples = (
        create_backend(settings),
        {key: list[np.ndarray]() for key in tracks.face_ids},
    )
    rows.sort()
    for row, luma in zip(
        rows, _read_frames(source, settings, tracks.time[rows] - 1e-4), strict=False
    ):
        window = backend.compute_window(tracks[row : row + 1].points[0])
        descriptor = compute_face_descriptor(luma, window)
        samples[tracks.face_id[row]].append(quality[row] ** 3 * descriptor)
    return {face_id: _average_descriptors(items) for face_id, items in samples.items()}


def _read_frames(source: Path, settings: Settings, times: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the luma at each of the sorted `times`: by seeking, or else in one pass."""
    with open_video(source, fps=settings.fps) as video:
        if not (isinstance(video, Video) and video.can_seek):
            read_count = 0
            for frame in video:
                due_count = int(times.searchsorted(frame.time, "right"))
                yield from (frame.luma for _ in range(due_count - read_count))
                read_count = due_count
            return
    for time in times.tolist():
        with open_video(source) as video:
            yield video.read_frame_at(time).luma


def _average_descriptors(descriptors: list[np.ndarray]) -> np.ndarray:
    total = np.sum(descriptors, 0)
    return total / (np.linalg.norm(total) + 1e-9)
