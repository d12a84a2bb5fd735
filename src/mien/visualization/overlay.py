"""Draw landmarks, pose, gaze, action units and events on the video."""

from collections.abc import Iterator
from pathlib import Path

import cv2
import numpy as np

from mien.core import ibug
from mien.core.events import Event, Events
from mien.core.pose import convert_gaze_to_vector, convert_pose_to_rotation
from mien.core.signals import ACTION_UNITS, GAZE_NAMES
from mien.core.tracks import NO_FACE, Person, Tracks
from mien.media.frame import FrameSource
from mien.media.sources import open_video
from mien.media.writing import write_video

Color = tuple[int, int, int]
FACE_COLORS = (80, 230, 160), (255, 190, 70), (110, 190, 255), (255, 130, 200)
AXIS_COLORS = (255, 90, 90), (90, 255, 90), (110, 140, 255)
GAZE_COLOR, BACKGROUND_COLOR = (255, 230, 70), (20, 20, 20)
GAZE_LENGTH = 0.4  # in face sizes, for a gaze at 90 degrees from the lens
MIN_UNITS_FACE_PIXELS = 60  # the bars of the action units would hide a smaller face's surroundings
MIN_LABEL_SECONDS = 0.3  # so that a blink's label can be read
FRACTION_BITS = 4  # OpenCV draws to a sixteenth of a pixel


def write_overlay(
    source: Path, tracks: Tracks, events: Events, path: Path, fps: float | None = None
) -> None:
    """Write to `path` a copy of the video at `source`, with the results drawn on it."""
    with open_video(source, fps=fps) as video:
        write_video(path, _draw_frames(video, tracks, events), video.frame_rate)


def _draw_frames(
    video: FrameSource, tracks: Tracks, events: Events
) -> Iterator[tuple[float, np.ndarray]]:
    """Match frames by index, because the results' timestamps may differ from the file's."""
    onsets = np.array([event.onset for event in events])
    ends = onsets + [max(event.duration, MIN_LABEL_SECONDS) for event in events]
    for frame in video:
        image = np.ascontiguousarray(frame.to_rgb())
        bounds = np.array([frame.index, frame.index + 1], tracks.frame.dtype)
        rows = tracks[slice(*np.searchsorted(tracks.frame, bounds))]
        for row in np.flatnonzero(rows.face_id != NO_FACE):
            face_id, time = int(rows.face_id[row]), rows.time[row]
            active = [events[index] for index in np.flatnonzero((onsets <= time) & (time <= ends))]
            labels = [_format_label(event) for event in active if event.face_id == face_id]
            name = tracks.people.get(face_id, Person()).name or f"face {face_id}"
            painter = _FacePainter(image, rows.points[row], FACE_COLORS[face_id % len(FACE_COLORS)])
            painter.draw_points()
            painter.draw_axes(rows.pose[row])
            painter.draw_gaze(*(rows.curve(angle)[row] for angle in GAZE_NAMES))
            painter.draw_action_units({unit: rows.curve(unit)[row] for unit in ACTION_UNITS})
            painter.draw_label(" ".join([name, *labels]))
        yield frame.time, image


def _format_label(event: Event) -> str:
    return event.trial_type.upper() + (f" ({event.target})" if event.target else "")


class _FacePainter:
    """Draws on and around one face, scaled to its size."""

    def __init__(self, image: np.ndarray, points: np.ndarray, color: Color) -> None:
        self._image, self._points, self._color = image, points, color
        self._size = float(np.ptp(points, axis=0).max())
        self._thickness = max(1, round(self._size / 200))

    def draw_points(self) -> None:
        for contour in ibug.CONTOURS if len(self._points) == ibug.POINT_COUNT else ():
            self._draw_line(self._points[contour], self._color, self._thickness)
        for point in self._points:
            self._draw_line(np.array([point, point]), self._color, self._thickness + 1)

    def draw_axes(self, pose: np.ndarray) -> None:
        if np.isnan(pose).any():
            return
        origin = self._points.max(0) + self._size * np.array([0.2, -0.2])
        axes = (convert_pose_to_rotation(pose) * (1, -1, -1)).T
        for axis, color in zip(axes, AXIS_COLORS, strict=True):
            tip = origin + 0.25 * self._size * axis[:2]
            self._draw_line(np.array([origin, tip]), color, self._thickness + 1)

    def draw_gaze(self, pitch: np.ndarray, yaw: np.ndarray) -> None:
        if np.isnan(pitch + yaw) or len(self._points) != ibug.POINT_COUNT:
            return
        offset = GAZE_LENGTH * self._size * convert_gaze_to_vector(pitch, yaw)[:2]
        for eye in (ibug.LEFT_EYE, ibug.RIGHT_EYE):
            center = self._points[eye].mean(0)
            self._draw_line(np.array([center, center + offset]), GAZE_COLOR, self._thickness + 1)

    def draw_action_units(self, intensities: dict[str, float]) -> None:
        """Draw a numbered bar for each unit that is not NaN, in a row below the face."""
        if self._size < MIN_UNITS_FACE_PIXELS:
            return
        step = max(self._size / 8, 14)
        left = self._points[:, 0].mean() - step * len(intensities) / 2
        bottom = min(self._points[:, 1].max() + 2 * step, len(self._image) - step)
        for index, (unit, intensity) in enumerate(intensities.items()):
            if np.isnan(intensity):
                continue
            x, y = round(left + index * step), round(bottom)
            for fraction, color in ((1, BACKGROUND_COLOR), (intensity, self._color)):
                top_right = x + round(0.85 * step), y - round(1.5 * step * fraction)
                cv2.rectangle(self._image, (x, y), top_right, color, cv2.FILLED)
            corner = x + round(0.85 * step), y + round(0.8 * step)
            cv2.rectangle(self._image, (x, y + 1), corner, BACKGROUND_COLOR, cv2.FILLED)
            style = cv2.FONT_HERSHEY_SIMPLEX, step / 50, self._color, 1, cv2.LINE_AA
            cv2.putText(self._image, str(int(unit[2:])), (x + 1, y + round(0.65 * step)), *style)

    def draw_label(self, text: str) -> None:
        scale, font = max(0.4, self._size / 250), cv2.FONT_HERSHEY_SIMPLEX
        left, top = self._points.min(0)
        (full_width, _), _ = cv2.getTextSize(text, font, scale, self._thickness)
        scale *= min((self._image.shape[1] - 6) / full_width, 1)
        (width, height), baseline = cv2.getTextSize(text, font, scale, self._thickness)
        x = max(min(int(left), self._image.shape[1] - width - 2), 0)
        y = max(int(top - 0.15 * self._size), round(25 * scale))
        corners = (x - 2, y - height - 2), (x + width + 2, y + baseline)
        cv2.rectangle(self._image, *corners, BACKGROUND_COLOR, cv2.FILLED)
        style = font, scale, self._color, self._thickness, cv2.LINE_AA
        cv2.putText(self._image, text, (x, y), *style)

    def _draw_line(self, points: np.ndarray, color: Color, thickness: int) -> None:
        vertices = np.rint(points * 2**FRACTION_BITS).astype(np.int32)
        cv2.polylines(self._image, [vertices], False, color, thickness, cv2.LINE_AA, FRACTION_BITS)
