"""The active shape model as a landmark backend, adapted to each person (sections 5 and 7)."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import cv2
import numpy as np

from mien.core.errors import MienError
from mien.core.face import Face
from mien.core.settings import Box
from mien.face.asm.detector import QUICK_SIDE, THOROUGH_SIDE, load_detector
from mien.face.asm.features import LEVELS, get_image_center
from mien.face.asm.model import (
    FRONTAL,
    ActiveShapeModel,
    AsmFit,
    LocalModel,
    ViewSwitch,
    convert_boxes_to_windows,
    fit_face_3d,
    fit_from_window,
    fit_proposal,
    fit_user_box,
    is_visible,
)
from mien.face.backend import Anchors, DeferredFace, get_ibug_anchors
from mien.geometry.transforms import Window, as_complex, as_pairs, sample_farthest_points

TEMPLATE_PIXELS = 20
MAX_TEMPLATES, MAX_MATCHES = 6, 3
TEMPLATE_INTERVAL = 5  # confident fits per candidate template
REDUNDANT_CORRELATION = 0.85  # a candidate this similar to a stored template is discarded
MIN_CORRELATION = 0.45
QUICK_SCALES, EXTRA_SCALES = [1.0, 0.8, 1.25], [0.64, 1.56]
MAX_SCAN_PIXELS = 320

HIGH_CONFIDENCE = 0.9
RECOVERY_CONFIDENCE = 0.6  # lower, because the prior is high where a face was just lost
# The cosine similarities to the person's descriptor that give a confidence of 0 and of 1.
SIMILARITY_RANGE = (0.25, 0.55)
DESCRIPTOR_UPDATE_RATE = 0.15

# The confidence that a new face needs is interpolated from the detector's votes for its box.
VOTE_RANGE, MIN_CONFIDENCE_RANGE = (1, 12), (0.97, 0.8)
MIN_BOX_CONFIDENCE = 0.3
FLOW_NOISE = 0.004  # window widths: the ridge of the shape constraint
MAX_ANCHORS = 30
MAX_LOST_FACES, MAX_MISSES = 2, 80


class Template(NamedTuple):
    """An upright thumbnail of a face, and the axis of the face's window."""

    pixels: np.ndarray
    axis: complex


class Redetector:
    """Finds a lost face by template matching. The first template is never evicted."""

    def __init__(self) -> None:
        self._templates: list[Template] = []
        self._fit_count = 0

    def update_templates(self, luma: np.ndarray, window: Window) -> None:
        """On every `TEMPLATE_INTERVAL`th call, store the face in `window` unless redundant."""
        self._fit_count += 1
        if self._fit_count % TEMPLATE_INTERVAL != 1:
            return
        patch = Window(window.center, window.width).crop(luma, TEMPLATE_PIXELS)
        scores = (_correlate_template(patch, stored).item() for stored in reversed(self._templates))
        if all(score < REDUNDANT_CORRELATION for score in scores):
            if len(self._templates) == MAX_TEMPLATES:
                del self._templates[1]
            self._templates.append(Template(patch, window.axis))

    def find_matches(self, luma: np.ndarray, thorough: bool) -> list[Window]:
        """Return the best matches. Unless `thorough`, try only the first and last templates."""
        templates, scales = self._templates, QUICK_SCALES + EXTRA_SCALES
        if not thorough:
            templates, scales = templates[:1] + templates[1:][-1:], QUICK_SCALES
        matches = [_find_match(luma, template, scale) for template in templates for scale in scales]
        best_matches = sorted(matches, key=lambda match: -match[0])[:MAX_MATCHES]
        return [window for correlation, window in best_matches if correlation > MIN_CORRELATION]


def _find_match(luma: np.ndarray, template: Template, scale: float) -> tuple[float, Window]:
    step = max(abs(template.axis) * scale / TEMPLATE_PIXELS, max(luma.shape) / MAX_SCAN_PIXELS)
    height, width = (round(side / step) + TEMPLATE_PIXELS for side in luma.shape)
    downscaled = Window(get_image_center(luma), width * step).crop(luma, width, height)
    _, correlation, _, (x, y) = cv2.minMaxLoc(_correlate_template(downscaled, template))
    offset = complex(2 * x + TEMPLATE_PIXELS - width, 2 * y + TEMPLATE_PIXELS - height) / 2
    return correlation, Window(get_image_center(luma) + step * offset, template.axis * scale)


def _correlate_template(image: np.ndarray, template: Template) -> np.ndarray:
    return cv2.matchTemplate(image, template.pixels, cv2.TM_CCOEFF_NORMED)


class AsmFitter:
    """The state of one person: the current view, and the local models as adapted to them."""

    def __init__(
        self,
        model: ActiveShapeModel,
        feature: str,
        anchors: Anchors,
        get_interpolation: Callable[[str], np.ndarray],
        luma: np.ndarray,
        first_fit: AsmFit,
    ) -> None:
        """`get_interpolation(view)` is the matrix from anchor residuals to a change of shape."""
        self._model, self._feature = model, feature
        self._anchors, self._get_interpolation = anchors, get_interpolation
        self._switch = ViewSwitch(first_fit.view)
        self._adapted_models: dict[str, LocalModel] = {}
        self._first_descriptor = self._mean_descriptor = model.describe_fit(luma, first_fit.points)
        self._redetector = Redetector()
        self._last_luma: np.ndarray | None = None
        self._confident_window: Window | None = None
        self.miss_count = 0  # redetection attempts since the face was last tracked

    def is_tracked_in(self, luma: np.ndarray) -> bool:
        """Return whether the face has been tracked into the frame `luma`."""
        return luma is self._last_luma

    def is_lost_near(self, luma: np.ndarray, window: Window) -> bool:
        """Return whether the face is not tracked in `luma`, and was last near `window`."""
        last = self._confident_window
        if last is None or self.is_tracked_in(luma):
            return False
        return abs(window.center - last.center) + 2 * abs(window.axis - last.axis) < last.width

    def redetect_face(self, luma: np.ndarray, thorough: bool) -> list[Window]:
        """Propose the last confident window, and then the template matches."""
        self.miss_count += 1
        if self._confident_window is None:
            return []
        return [self._confident_window, *self._redetector.find_matches(luma, thorough)]

    def fit_landmarks(self, luma: np.ndarray, points: np.ndarray) -> Face:
        """Refine the approximate `points`. At low confidence, also refit from the mean shape."""
        model, local_model, view = self._model, self._get_local_model(), self._switch.view
        steps = local_model.tracking_steps
        points = model.refine_points(luma, points, view, local_model, LEVELS[1:], steps)
        confidence = self.score_fit(luma, points)
        if confidence < RECOVERY_CONFIDENCE:
            window = self._confident_window or model.compute_window(points)
            refit_points = fit_from_window(model, self._feature, luma, window).points
            refit_confidence = self.score_fit(luma, refit_points)
            if refit_confidence > max(confidence, RECOVERY_CONFIDENCE):
                points, confidence = refit_points, refit_confidence
        return self.accept_fit(luma, points, confidence)

    def score_fit(self, luma: np.ndarray, points: np.ndarray) -> float:
        """Return the greater of the generic and the person-specific confidence.

        Only a high generic confidence updates the person's mean descriptor.
        """
        descriptor = self._model.describe_fit(luma, points)
        generic_confidence = self._model.predict_confidence(descriptor)
        references = self._first_descriptor, self._mean_descriptor
        similarity = max(_compute_cosine(descriptor, reference) for reference in references)
        if generic_confidence >= HIGH_CONFIDENCE:
            change = descriptor - self._mean_descriptor
            self._mean_descriptor = self._mean_descriptor + DESCRIPTOR_UPDATE_RATE * change
        if not is_visible(self._model, luma, points):
            return 0.0
        return max(generic_confidence, float(np.interp(similarity, SIMILARITY_RANGE, (0, 1))))

    def accept_fit(self, luma: np.ndarray, points: np.ndarray, confidence: float) -> Face:
        """Build a `Face`. The first confident fit in each view adapts that view's local model."""
        view = self._switch.view
        if confidence >= HIGH_CONFIDENCE or self._confident_window is None:
            shape = self._model.align_shape(luma, points)
            self._confident_window = shape.window
            self._redetector.update_templates(luma, shape.window)
            if view not in self._adapted_models:
                self._adapted_models[view] = self._get_local_model().adapt_to_face(shape)
        if self._model.is_ibug:
            rotation, depth, _ = fit_face_3d(points)
        else:
            rotation, depth = np.full((3, 3), np.nan), np.zeros(len(points))
        return Face(points, depth, rotation, confidence, view=view)

    def constrain_shape(
        self,
        luma: np.ndarray,
        points: np.ndarray,
        flow_residual: np.ndarray,
        is_tracked: np.ndarray,
    ) -> np.ndarray:
        """Return the valid shape that fits `flow_residual`. Search for the untracked anchors."""
        shape, view = self._model.align_shape(luma, points), self._switch.view
        residuals = as_pairs(as_complex(flow_residual) / shape.window.axis)
        if not is_tracked.all():
            displacements = self._get_local_model().predict_displacements(shape, LEVELS[-1])
            residuals[~is_tracked] = self._anchors.weights[~is_tracked] @ displacements
        change = (residuals.ravel() @ self._get_interpolation(view)).reshape(-1, 2)
        space = self._model.views[view].space
        return shape.window.to_image(space.clamp(shape.local_points + change))

    def measure_features(self, luma: np.ndarray, face: Face, window: Window) -> DeferredFace:
        """Measure the eyelids, if the model has eyes."""
        if self._model.eyelid_regressor:
            face = self._model.eyelid_regressor.measure_eyes(luma, face, window)
        return lambda: face

    def update_view(self, luma: np.ndarray, points: np.ndarray) -> str:
        """Record that the face is tracked in `luma`, and return the current view."""
        self._last_luma, self.miss_count = luma, 0
        if self._switch.advance_frame():
            self._switch.add_vote(self._model.classify_view(luma, points))
        return self._switch.view

    def _get_local_model(self) -> LocalModel:
        view = self._switch.view
        return self._adapted_models.get(view) or self._model.get_local_model(view, self._feature)


def _compute_cosine(first: np.ndarray, second: np.ndarray) -> float:
    return float(first @ second / (np.sqrt((first @ first) * (second @ second)) + 1e-9))


class AsmBackend:
    """Detects human faces, and fits the model to each."""

    has_views = True

    def __init__(self, model: ActiveShapeModel, feature: str = "gradients") -> None:
        self.model, self.feature, self.parts = model, feature, model.parts
        self.anchors = get_ibug_anchors() if model.is_ibug else _build_planar_anchors(model)
        weights = self.anchors.weights
        self._get_interpolation = cache(
            lambda view: model.views[view].space.compute_interpolation_matrix(weights, FLOW_NOISE)
        )
        self._fitters: list[AsmFitter] = []
        self._votes: dict[Window, float] = {}  # of the detector's latest proposals

    def compute_window(self, points: np.ndarray) -> Window:
        """Return the window of the face whose landmarks are `points`."""
        return self.model.compute_window(points)

    def propose_windows(self, luma: np.ndarray, thorough: bool) -> list[Window]:
        """Run the detector, and redetect recently lost faces by their templates."""
        boxes = load_detector().detect_boxes(luma, QUICK_SIDE)
        if thorough:  # its scales lie between the quick scan's, so a large face is tested twice
            boxes |= load_detector().detect_boxes(luma, THOROUGH_SIDE)
        proposals = convert_boxes_to_windows(self.model, boxes)
        self._votes = dict(zip(proposals, boxes.values(), strict=True))
        self._fitters = [fitter for fitter in self._fitters if fitter.miss_count < MAX_MISSES]
        lost_fitters = [fitter for fitter in self._fitters if not fitter.is_tracked_in(luma)]
        for fitter in lost_fitters[:-MAX_LOST_FACES]:
            self._fitters.remove(fitter)
        for fitter in lost_fitters[-MAX_LOST_FACES:]:
            proposals += fitter.redetect_face(luma, thorough)[:2]
        return proposals

    def initialize_fitter(self, luma: np.ndarray, window: Window) -> tuple[AsmFitter, Face] | None:
        """Fit the proposed `window` to convergence, or return None if it contains no face."""
        fit = fit_proposal(self.model, self.feature, luma, window)
        if fit.confidence < self._get_min_confidence(luma, window, fit.points):
            return None
        return self._add_fitter(luma, fit)

    def _get_min_confidence(self, luma: np.ndarray, proposal: Window, points: np.ndarray) -> float:
        window = self.compute_window(points)
        if any(fitter.is_lost_near(luma, window) for fitter in self._fitters):
            return RECOVERY_CONFIDENCE
        if proposal in self._votes:
            return float(np.interp(self._votes[proposal], VOTE_RANGE, MIN_CONFIDENCE_RANGE))
        return HIGH_CONFIDENCE

    def _add_fitter(self, luma: np.ndarray, fit: AsmFit) -> tuple[AsmFitter, Face]:
        fitter = AsmFitter(
            self.model, self.feature, self.anchors, self._get_interpolation, luma, fit
        )
        self._fitters.append(fitter)
        return fitter, fitter.accept_fit(luma, fit.points, fit.confidence)


class BoxedAsmBackend(AsmBackend):
    """Tracks only the face that is in the user's `box` in the first frame, without the detector."""

    def __init__(self, model: ActiveShapeModel, feature: str, box: Box) -> None:
        super().__init__(model, feature)
        x, y, width, height = self._box = box
        center = complex(x + (width - 1) / 2, y + (height - 1) / 2)
        self._window = Window(center, (width + height) / 2)

    def propose_windows(self, luma: np.ndarray, thorough: bool) -> list[Window]:
        """Propose the box initially, and the template matches whenever the face is lost."""
        if not self._fitters:
            return [self._window]
        (fitter,) = self._fitters
        return [] if fitter.is_tracked_in(luma) else fitter.redetect_face(luma, thorough)

    def initialize_fitter(self, luma: np.ndarray, window: Window) -> tuple[AsmFitter, Face] | None:
        """Create the only fitter from the box, or resume it in the proposed `window`."""
        if not self._fitters:
            return self._initialize_from_box(luma)
        (fitter,) = self._fitters
        if fitter.is_tracked_in(luma):
            return None
        points = fit_from_window(self.model, self.feature, luma, window, min_confidence=0).points
        confidence = fitter.score_fit(luma, points)
        if confidence < self._get_min_confidence(luma, window, points):
            return None
        fitter.update_view(luma, points)
        return fitter, fitter.accept_fit(luma, points, confidence)

    def _initialize_from_box(self, luma: np.ndarray) -> tuple[AsmFitter, Face]:
        fit = fit_user_box(self.model, self.feature, luma, self._window)
        if fit.confidence < MIN_BOX_CONFIDENCE:
            raise MienError(
                f"the box holds no face that the model can fit: box is {self._box}, and the first"
                f" frame is {luma.shape[1]}x{luma.shape[0]}; give X Y WIDTH HEIGHT in pixels"
            )
        return self._add_fitter(luma, fit._replace(confidence=max(fit.confidence, HIGH_CONFIDENCE)))


def _build_planar_anchors(model: ActiveShapeModel) -> Anchors:
    """Choose evenly spaced landmarks, at zero depth. Rigidity is their inverse variance."""
    indices = sample_farthest_points(as_complex(model.reference), MAX_ANCHORS)
    bases = model.views[FRONTAL].space.bases
    deviations = np.linalg.norm(bases[:, indices], axis=(0, 2)) + 1e-6
    rigidity = (deviations.min() / deviations) ** 2
    rigidity[np.isin(indices, sum(model.parts.eyes, ()))] *= 0.3  # eyelids move independently
    depth = np.zeros_like(rigidity)
    return Anchors(np.eye(len(model.reference))[indices], rigidity, depth, depth)
