"""Render a portrait with a given head pose and expression, as video with ground truth."""

from importlib.metadata import distribution

import cv2
import numpy as np

from mien.core import ibug
from mien.core.errors import MienError
from mien.core.numerics import solve_ridge
from mien.core.pose import convert_pose_to_rotation
from mien.face.backend import get_ibug_anchors
from mien.face.detection import find_faces
from mien.face.network.layout import compute_face_window

GRID_STEP = 4  # pixels between evaluations of the warp, which is smooth

BROW_HEIGHT, BROW_LIFT = 0.3, 0.08  # in eye spans: neutral height, and added height
EYEBALL_RADIUS, IRIS_RADIUS = 0.45, 0.24  # in eye widths
SCLERA_COLOR = 205, 160, 145


def portrait() -> np.ndarray:
    """Return the US Navy's 1984 photograph of Grace Hopper, which Matplotlib ships, as RGB."""
    samples = distribution("matplotlib").locate_file("matplotlib/mpl-data/sample_data")
    file = samples / "grace_hopper.jpg"
    return cv2.imdecode(np.fromfile(str(file), np.uint8), cv2.IMREAD_COLOR_RGB)[:448]


class Puppet:
    """A frontal RGB portrait, texture-mapped onto a surface through its landmarks."""

    def __init__(self, portrait: np.ndarray) -> None:
        faces = find_faces(portrait)
        if not faces:
            raise MienError("the portrait shows no face")
        self.portrait, self.points = portrait, faces[0].points
        height, width = portrait.shape[:2]
        size = width // GRID_STEP, height // GRID_STEP
        self._pixels = np.dstack(np.meshgrid(range(width), range(height))).astype(np.float32)
        self._grid = cv2.resize(self._pixels, size)
        self._to_grid = np.array(size, np.float32) / (width, height)

        window, anchors = compute_face_window(self.points), get_ibug_anchors()
        vertices = np.c_[self.points, faces[0].depth]
        skin = anchors.weights @ vertices + np.outer(anchors.depth_offset, (0, 0, window.width))
        vertices, max_depth = np.r_[vertices, skin], faces[0].depth.max()
        local = window.to_local(self._grid)
        depth = _interpolate_depth(window.to_local(vertices[:, :2]), vertices[:, 2], local)
        depth = cv2.GaussianBlur(np.minimum(depth, max_depth), (0, 0), 1) - max_depth
        radius = np.hypot(local[..., 0] / 0.5, (local[..., 1] + 0.25) / 0.72)
        self._head_weights = np.interp(radius, (1, 1.5), (1, 0))[..., None]  # 0 on the background
        pivot = window.to_image(np.array([[0, 0.15]]))[0]
        self._surface_points = np.dstack([self._grid - pivot, depth])

    def render(
        self,
        pose: np.ndarray,
        openness: tuple[float, float] = (1, 1),
        smile: float = 0,
        brow_raise: float = 0,
        frown: float = 0,
        eye_yaw: float = 0,
    ) -> np.ndarray:
        """Render at `pose` (pitch, yaw, roll in degrees) and (left, right) eye `openness`.

        `eye_yaw` rotates the eyes within the head, in degrees.
        """
        image = self.portrait.copy()
        for eye, eye_openness in zip((ibug.LEFT_EYE, ibug.RIGHT_EYE), openness, strict=True):
            if eye_yaw:
                rotate_eye(image, self.points[eye], float(eye_yaw))
            if eye_openness < 1:
                lower_lid(image, self.points[eye], float(1 - eye_openness))
        if smile:
            paint_smile(image, self.points, float(smile))
        if brow_raise:
            raise_brows(image, self.points, float(brow_raise))
        if frown:
            paint_frown(image, self.points, float(frown))
        return self._rotate_head(image, pose) if np.any(pose) else image

    def _rotate_head(self, image: np.ndarray, pose: np.ndarray) -> np.ndarray:
        change = convert_pose_to_rotation(pose) - np.eye(3)
        flow = (self._head_weights * (self._surface_points @ change.T)[..., :2]).astype(np.float32)
        inverse_flow = flow
        for _ in range(6):  # invert the flow by fixed-point iteration
            source = ((self._grid - inverse_flow + 0.5) * self._to_grid - 0.5).astype(np.float32)
            inverse_flow = (inverse_flow + _sample_image(flow, source, cv2.BORDER_REPLICATE)) / 2
        source = self._pixels - cv2.resize(inverse_flow, image.shape[1::-1])
        return _sample_image(image, source, cv2.BORDER_REFLECT)


def _sample_image(image: np.ndarray, positions: np.ndarray, border: int) -> np.ndarray:
    return cv2.remap(image, positions, None, cv2.INTER_LINEAR, borderMode=border)


def _interpolate_depth(positions: np.ndarray, depths: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """Interpolate `depths` at `positions` over `grid` with radial basis functions."""

    def evaluate_basis(points: np.ndarray) -> np.ndarray:
        return np.hypot(np.linalg.norm(points[..., None, :] - positions, axis=-1), 0.05)

    weights = solve_ridge(evaluate_basis(positions), depths - depths.min(), -0.01)
    return evaluate_basis(grid) @ weights + depths.min()


def lower_lid(image: np.ndarray, eye: np.ndarray, closure: float) -> None:
    """Draw an eyelid and lashes over (6, 2) `eye` points, for `closure` from 0 to 1."""
    width = float(np.ptp(eye[:, 0]))
    left, top = (eye.min(0) - width / 2).astype(int).clip(0)
    patch = image[top : top + round(1.6 * width), left : left + round(2 * width)]
    eye = eye - (left, top)
    x = np.linspace(eye[0, 0] - 0.06 * width, eye[3, 0] + 0.06 * width, 16)
    upper, lower = _fit_parabola(eye[[0, 1, 2, 3]], x), _fit_parabola(eye[[0, 5, 4, 3]], x)
    edge = np.c_[x, upper + closure * (lower + 0.04 * width - upper)]
    crease = np.c_[x, upper - 0.14 * width]
    cheek = round(lower.max() + 0.15 * width)
    skin = np.median(patch[cheek : cheek + 4, round(x[0]) : round(x[-1])], axis=(0, 1))
    lid, mask = np.full_like(patch, 0.92 * skin), np.zeros(patch.shape[:2], np.float32)
    outline = np.r_[crease, edge[::-1] + np.array([0, 0.07 * width])]
    cv2.fillPoly(mask, [_round_points(outline)], 1)
    lashes, thickness = (0.3 * skin).tolist(), max(1, round(width / 18))
    cv2.polylines(lid, [_round_points(edge)], False, lashes, thickness, cv2.LINE_AA)
    mask = cv2.GaussianBlur(mask, (0, 0), width / 30) * min(1, 5 * closure)
    patch[:] = cv2.blendLinear(cv2.GaussianBlur(lid, (0, 0), width / 50), patch, mask, 1 - mask)


def rotate_eye(image: np.ndarray, eye: np.ndarray, yaw: float) -> None:
    """Move the iris over a drawn sclera, within (6, 2) `eye` points, for `yaw` in degrees."""
    width = float(np.ptp(eye[:, 0]))
    left, top = (eye.mean(0) - 0.6 * width).astype(int).clip(0)
    patch = image[top : top + round(1.2 * width), left : left + round(1.2 * width)]
    rows, columns = np.indices(patch.shape[:2], np.float32) / np.float32(width)
    luma = cv2.GaussianBlur(patch.mean(2), (0, 0), width / 8)
    is_central = np.hypot(rows - 0.6, columns - 0.6) < 0.25
    iris = np.where(is_central, luma, np.inf).argmin()
    x, y = columns - columns.flat[iris], rows - rows.flat[iris]  # in eye widths from the iris
    shift = -EYEBALL_RADIUS * float(np.sin(np.radians(yaw)))
    moved = cv2.warpAffine(patch, np.array([[1, 0, shift * width], [0, 1, 0]]), patch.shape[1::-1])
    iris_mask = ((IRIS_RADIUS - np.hypot(x - shift, y)) * 20).clip(0, 1)
    sclera = np.full_like(patch, SCLERA_COLOR)
    eyeball = cv2.blendLinear(moved, sclera, iris_mask, 1 - iris_mask)
    opening = ((1 - (x / 0.45) ** 2 - np.abs(y - 0.02) / 0.19) * 4).clip(0, 1)
    opening *= min(1, abs(yaw) / 5)
    patch[:] = cv2.blendLinear(eyeball, patch, opening, 1 - opening)


def raise_brows(image: np.ndarray, points: np.ndarray, intensity: float) -> None:
    """Draw raised brows on the forehead. Warping the real ones would distort glasses."""
    span = _measure_eye_span(points)
    lift = np.array([0, -BROW_LIFT * span * intensity])
    brows = [brow + lift for brow in _make_brows(points)]
    _draw_dark_lines(image, brows, span, 0.05, 0.85 * min(1, 2 * intensity))


def paint_frown(image: np.ndarray, points: np.ndarray, intensity: float) -> None:
    """Paint over the resting brows, and draw lowered, contracted ones with two furrows."""
    span, (right, left) = _measure_eye_span(points), _make_brows(points)
    x, y = _round_points((right[-1] + left[0]) / 2)
    radius, opacity = max(1, round(span / 20)), min(1, 2 * intensity)
    skin = np.median(image[y - 2 * radius : y, x - radius : x + radius], axis=(0, 1))
    mask = _make_line_mask(image, [right, left], 0.22 * span, span / 30) * opacity
    image[:] = cv2.blendLinear(np.full_like(image, 0.92 * skin), image, mask, 1 - mask)
    medial = np.linspace(0, 1, len(right))[:, None]  # from the outer end to the inner end
    right = right + span * intensity * ((0, 0.16) + medial * (0.09, 0.08))
    left = left + span * intensity * ((0, 0.16) + medial[::-1] * (-0.09, 0.08))
    _draw_dark_lines(image, [right, left], span, 0.06, 0.95 * opacity)
    center = (right[-1] + left[0]) / 2
    furrows = [center + span * np.array([(1.5 * x, -0.22), (x, -0.02)]) for x in (-0.04, 0.04)]
    _draw_dark_lines(image, furrows, span, 0.02, 0.9 * intensity)


def _make_brows(points: np.ndarray) -> list[np.ndarray]:
    """Return a neutral arch above the right and the left eye, each from the image's left."""
    span, fractions = _measure_eye_span(points), np.linspace(-0.2, 1.2, 12)[:, None]
    arch = np.c_[0 * fractions, (fractions - 0.5) ** 2] * 0.17 * span
    eyes = points[[36, 39]], points[[42, 45]]
    return [
        start + fractions * (end - start) + arch - (0, BROW_HEIGHT * span) for start, end in eyes
    ]


def _draw_dark_lines(
    image: np.ndarray, lines: list[np.ndarray], span: float, thickness: float, opacity: float
) -> None:
    """Darken `image` along `lines`, whose `thickness` is a fraction of the eye `span`."""
    mask = _make_line_mask(image, lines, thickness * span, span / 60) * opacity
    image[:] = cv2.blendLinear(image // 4, image, mask, 1 - mask)


def _make_line_mask(
    image: np.ndarray, lines: list[np.ndarray], thickness: float, sigma: float
) -> np.ndarray:
    """Return a mask of `lines` in `image`. `thickness` and the blur's `sigma` are in pixels."""
    mask = np.zeros(image.shape[:2], np.float32)
    cv2.polylines(mask, [*map(_round_points, lines)], False, 1, max(1, round(thickness)))
    return cv2.GaussianBlur(mask, (0, 0), sigma)


def paint_smile(image: np.ndarray, points: np.ndarray, intensity: float) -> None:
    """Displace the lip corners outward and upward, and draw the upper teeth."""
    span = _measure_eye_span(points)
    lips = points[ibug.MOUTH]
    center, half_width = lips.mean(0), (points[54, 0] - points[48, 0]) / 2
    lateral = ((lips[:, 0] - center[0]) / half_width).clip(-1, 1)
    displacements = intensity * span * np.c_[0.08 * lateral, -0.02 - 0.07 * lateral**2]
    is_lower = np.isin(ibug.MOUTH, [55, 56, 57, 58, 59, 65, 66, 67])
    displacements[is_lower, 1] += 0.11 * span * intensity * (1 - lateral[is_lower] ** 2)
    _displace_pixels(image, lips, displacements, radius=0.16 * span)
    moved = lips + displacements
    x = np.linspace(moved[0, 0] + 0.03 * span, moved[6, 0] - 0.03 * span, 16)
    upper = _fit_parabola(moved[[0, 13, 14, 15, 6]], x)
    lower = np.maximum(_fit_parabola(moved[[0, 19, 18, 17, 6]], x), upper)
    mask = np.zeros(image.shape[:2], np.float32)
    cv2.fillPoly(mask, [_round_points(np.r_[np.c_[x, upper], np.c_[x, lower][::-1]])], 1)
    mask = cv2.GaussianBlur(mask, (0, 0), span / 120) * min(1, 3 * intensity)
    mouth = np.full_like(image, (70, 35, 35))
    teeth = np.r_[np.c_[x, upper][1:-1], np.c_[x, upper + 0.75 * (lower - upper)][-2:0:-1]]
    cv2.fillPoly(mouth, [_round_points(teeth)], (225, 210, 190), cv2.LINE_AA)
    mouth = cv2.GaussianBlur(mouth, (0, 0), span / 120)
    image[:] = cv2.blendLinear(mouth, image, mask, 1 - mask)


def _displace_pixels(
    image: np.ndarray, positions: np.ndarray, displacements: np.ndarray, radius: float
) -> None:
    """Displace the pixels at `positions`, with a falloff of about `radius` pixels."""
    ends = positions + displacements
    left, top = (ends.min(0) - 4 * radius).astype(int).clip(0)
    right, bottom = np.minimum(ends.max(0) + 4 * radius, image.shape[1::-1]).astype(int)
    grid = np.dstack(np.meshgrid(np.arange(left, right), np.arange(top, bottom)))
    distances = np.linalg.norm(grid[:, :, None] - ends, axis=3) / radius
    weights = np.exp(-(distances**2) / 2) / (distances**2 + 0.05)
    source = grid - weights @ displacements / (weights.sum(2, keepdims=True) + 0.3)
    warped = cv2.remap(image, source.astype(np.float32), None, cv2.INTER_LINEAR)
    image[top:bottom, left:right] = warped


def _measure_eye_span(points: np.ndarray) -> float:
    right, left = ibug.OUTER_EYE_CORNERS
    return float(np.linalg.norm(points[left] - points[right]))


def _fit_parabola(points: np.ndarray, x: np.ndarray) -> np.ndarray:
    return np.polyval(np.polyfit(points[:, 0], points[:, 1], 2), x)


def _round_points(points: np.ndarray) -> np.ndarray:
    return np.rint(points).astype(np.int32)
