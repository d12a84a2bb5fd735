"""The multi-view active shape model, its views (section 4), and fitting it (section 7)."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol, Self

import cv2
import numpy as np

from mien import models
from mien.core.face import Parts
from mien.core.numerics import scalar_sigmoid
from mien.core.pose import convert_pose_to_rotation, convert_rotation_to_pose
from mien.face.asm.eyes import EyelidRegressor
from mien.face.asm.features import (
    LEVEL_PIXELS,
    LEVELS,
    AlignedShape,
    KernelMachine,
    compute_box_descriptor,
    fit_window,
)
from mien.face.asm.local_models import DescentMap, DescentModel, DescriptorExtractor, ProfileModel
from mien.geometry.shape_models import ShapeFit3D, ShapeSpace, fit_shape_3d
from mien.geometry.transforms import Window, as_complex, compute_enclosing_window

FRONTAL = "frontal"
VIEWS = (FRONTAL, "left", "right", "up", "down")
MIRRORED_VIEWS = {"left": "right", "right": "left"}
BORDER_DEGREES = 22.5
OVERLAP_DEGREES = 10.0
VOTES_TO_SWITCH = 5
SKIPPED_FRAMES = 2  # between votes, while the classifier agrees with the current view

LEVEL_TOLERANCE_PIXELS = 0.05  # a level has converged when the mean displacement is smaller
PASS_TOLERANCE_WIDTHS = 0.003  # the same for a pass over the levels, in window widths
MAX_PASSES = 3
CONFIDENCE_LEVEL = 2  # the pyramid level whose descriptor gives the confidence
REJECT_CONFIDENCE, ACCEPT_CONFIDENCE = 0.1, 0.99
RETRY_SCALE = 0.75
MIN_WIDTH_PIXELS = 16
# The offset and scale from a user's box to the detector's, if it frames the face, the head or more.
BOX_HYPOTHESES = ((0, 1.0), (0.08j, 0.75), (0.08j, 0.55))
# The mesh behind `shape.npz` underestimates head rotation by these factors: pitch, yaw and roll.
POSE_GAIN = np.array([1.4, 1.07, 1.0])


def classify_pose(pitch: float, yaw: float) -> tuple[str, ...]:
    """Return the views that contain a pose, in degrees, the nearest first. Views overlap."""
    scores = {FRONTAL: BORDER_DEGREES, "left": -yaw, "right": yaw, "up": -pitch, "down": pitch}
    ranked = sorted(VIEWS, key=lambda view: -scores[view])
    return tuple(view for view in ranked if scores[view] >= scores[ranked[0]] - OVERLAP_DEGREES / 2)


class ViewSwitch:
    """Switches view after `VOTES_TO_SWITCH` consecutive votes, and only to or from `FRONTAL`."""

    def __init__(self, view: str) -> None:
        self.view = self._candidate = view
        self._vote_count = self._frames_to_skip = 0

    def advance_frame(self) -> bool:
        """Count a frame, and return whether `add_vote` must be called for it."""
        self._frames_to_skip -= 1
        return self._frames_to_skip < 0

    def add_vote(self, predicted_view: str) -> None:
        """Count the classifier's prediction for the current frame."""
        if predicted_view == self.view:
            self._vote_count, self._frames_to_skip = 0, SKIPPED_FRAMES
            return
        candidate = predicted_view if self.view == FRONTAL else FRONTAL
        self._vote_count = self._vote_count + 1 if candidate == self._candidate else 1
        self._candidate = candidate
        if self._vote_count >= VOTES_TO_SWITCH:
            self.view, self._vote_count = candidate, 0


class LocalModel(Protocol):
    """The appearance around each landmark, in one view."""

    max_steps: ClassVar[int]  # per level, when fitting to convergence
    tracking_steps: ClassVar[int]  # per level, when refining a tracked shape

    def predict_displacements(self, shape: AlignedShape, level: int) -> np.ndarray:
        """Return the (points, 2) displacements, in window coordinates."""

    def update_shape(self, shape: AlignedShape, level: int, space: ShapeSpace) -> np.ndarray:
        """Return the valid shape that best fits those displacements, in window coordinates."""

    def adapt_to_face(self, shape: AlignedShape) -> Self:
        """Return a copy that is adapted to the person whose converged fit is `shape`."""


@dataclass(frozen=True, eq=False)
class View:
    """The shape space and both local models of one view."""

    space: ShapeSpace
    profiles: ProfileModel
    descent_maps: Sequence[DescentMap]


@dataclass(frozen=True, eq=False)
class ActiveShapeModel:
    """A trained model. Methods take and return `points` as (points, 2) image pixels."""

    reference: np.ndarray  # (points, 2): the mean shape of all views, in window coordinates
    parts: Parts
    is_ibug: bool  # the landmarks are iBUG's 68, from which a pose can be estimated
    views: Mapping[str, View]
    view_classifier: KernelMachine | None  # one output per view; None if there is only one view
    extractors: Sequence[DescriptorExtractor]
    eyelid_regressor: EyelidRegressor | None
    confidence_weights: np.ndarray  # logistic weights on `describe_fit`, then the intercept
    window_in_box: np.ndarray  # (2, 2): the window's center and axis, in the detector's box

    def compute_window(self, points: np.ndarray) -> Window:
        """Return the window that aligns `points` to the reference shape."""
        return fit_window(self.reference, points)

    def align_shape(self, luma: np.ndarray, points: np.ndarray) -> AlignedShape:
        """Align `points` to the reference shape."""
        return AlignedShape.from_points(luma, self.reference, points)

    def initialize_points(self, window: Window, view: str) -> np.ndarray:
        """Return the mean shape of `view`, positioned in `window`."""
        return window.to_image(self.views[view].space.mean)

    def classify_box(self, luma: np.ndarray, box: Window) -> str:
        """Return the view of the face in a square `box` that extends 15% past its landmarks."""
        names = list(self.views)
        if self.view_classifier is None:
            return names[0]
        return names[self.view_classifier(compute_box_descriptor(luma, box)[None]).argmax()]

    def classify_view(self, luma: np.ndarray, points: np.ndarray) -> str:
        """Return the view of the face whose landmarks are `points`."""
        box = compute_enclosing_window(points, self.compute_window(points).radians)
        return self.classify_box(luma, box)

    def get_local_model(self, view: str, feature: str) -> LocalModel:
        """Return the local model of `view` for `feature`, "profiles" or "gradients"."""
        if feature == "profiles":
            return self.views[view].profiles
        return DescentModel(self.extractors, self.views[view].descent_maps)

    def refine_points(
        self,
        luma: np.ndarray,
        points: np.ndarray,
        view: str,
        local_model: LocalModel,
        levels: Iterable[int],
        max_steps: int,
    ) -> np.ndarray:
        """Refine `points` from coarse to fine, with up to `max_steps` updates per level."""
        may_stop_early = max_steps > local_model.tracking_steps
        for level in levels:
            tolerance = LEVEL_TOLERANCE_PIXELS / LEVEL_PIXELS[level]
            for _ in range(max_steps):
                shape = self.align_shape(luma, points)
                updated = local_model.update_shape(shape, level, self.views[view].space)
                points = shape.window.to_image(updated)
                if may_stop_early and np.abs(updated - shape.local_points).mean() < tolerance:
                    break
        return points

    def describe_fit(self, luma: np.ndarray, points: np.ndarray) -> np.ndarray:
        """Return the descriptor of the texture at the fitted `points`."""
        return self.extractors[CONFIDENCE_LEVEL](self.align_shape(luma, points), CONFIDENCE_LEVEL)

    def predict_confidence(self, descriptor: np.ndarray) -> float:
        """Return the probability that `descriptor` is that of a well fitted face."""
        weights = self.confidence_weights
        return scalar_sigmoid(float(descriptor @ weights[:-1] + weights[-1]))


class AsmFit(NamedTuple):
    """The result of fitting one face."""

    points: np.ndarray
    view: str
    confidence: float


def fit_from_window(
    model: ActiveShapeModel,
    feature: str,
    luma: np.ndarray,
    window: Window,
    min_confidence: float = REJECT_CONFIDENCE,
) -> AsmFit:
    """Fit from the mean shape in `window` to convergence. Stop early below `min_confidence`."""
    view = model.classify_box(luma, window)
    points, confidence = model.initialize_points(window, view), 0.0
    for pass_index in range(MAX_PASSES):
        previous_points = points
        if pass_index == 1:  # the first pass only estimates the window and the view
            points = model.initialize_points(model.compute_window(points), view)
        levels = LEVELS if pass_index < 2 else LEVELS[1:]
        local_model = model.get_local_model(view, feature)
        points = model.refine_points(luma, points, view, local_model, levels, local_model.max_steps)
        confidence = 0.0
        if is_visible(model, luma, points):
            confidence = model.predict_confidence(model.describe_fit(luma, points))
        if confidence < min_confidence:
            break
        view = model.classify_view(luma, points)
        if np.abs(points - previous_points).mean() < PASS_TOLERANCE_WIDTHS * window.width:
            break
    return AsmFit(points, view, confidence)


def fit_proposal(model: ActiveShapeModel, feature: str, luma: np.ndarray, window: Window) -> AsmFit:
    """Fit `window` and, if uncertain, a smaller one too: the detector may have included a hat."""
    fit = fit_from_window(model, feature, luma, window)
    if not REJECT_CONFIDENCE <= fit.confidence < ACCEPT_CONFIDENCE:
        return fit
    retry = fit_from_window(model, feature, luma, Window(window.center, RETRY_SCALE * window.axis))
    return max(fit, retry, key=lambda candidate: candidate.confidence)


def fit_user_box(model: ActiveShapeModel, feature: str, luma: np.ndarray, box: Window) -> AsmFit:
    """Fit at several scales, as `box` may be tight or loose. Return the most confident fit."""
    windows = [Window(box.center, scale * box.axis) for scale in (1.3, 1.0)]
    boxes = [Window(box.center + dy * box.axis, scale * box.axis) for dy, scale in BOX_HYPOTHESES]
    windows += convert_boxes_to_windows(model, boxes)
    fits = [fit_from_window(model, feature, luma, window, min_confidence=0) for window in windows]
    return max(fits, key=lambda fit: fit.confidence)


def convert_boxes_to_windows(model: ActiveShapeModel, boxes: Iterable[Window]) -> list[Window]:
    """Return the model's window in each of the detector's `boxes`."""
    center, axis = as_complex(model.window_in_box).tolist()
    return [Window(box.center + box.axis * center, box.axis * axis) for box in boxes]


def is_visible(model: ActiveShapeModel, luma: np.ndarray, points: np.ndarray) -> bool:
    """Return whether most `points` are inside `luma`, in a window of `MIN_WIDTH_PIXELS` or more."""
    inside_count = ((points >= 0) & (points < luma.shape[::-1])).all(1).sum()
    is_inside = bool(2 * inside_count > len(points))
    return is_inside and model.compute_window(points).width >= MIN_WIDTH_PIXELS


def fit_face_3d(points: np.ndarray) -> ShapeFit3D:
    """Fit the bundled 3D face to (68, 2) `points`. Depth is in pixels, the residual in widths."""
    shape = models.load_arrays("shape")
    window = fit_window(shape["mean"][:, :2], points)
    rotation, depth, residual = fit_shape_3d(window.to_local(points), shape["mean"], shape["modes"])
    local_rotation = convert_pose_to_rotation(convert_rotation_to_pose(rotation) * POSE_GAIN)
    window_rotation = cv2.Rodrigues(np.array([0, 0, window.radians]))[0]
    return ShapeFit3D(window_rotation @ local_rotation, depth * window.width, residual)
