"""Measure the eyes and the expression of a face whose position and pose are known."""

import cmath
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from mien.core import ibug
from mien.core.face import Face, convert_aperture_to_openness
from mien.core.numerics import scalar_sigmoid
from mien.core.signals import ACTION_UNIT_NAMES
from mien.face.backend import DeferredFace
from mien.face.network import layout
from mien.face.network.calibration import calibrate_gaze
from mien.face.network.layout import EXPRESSION_OUTPUTS, EYE_OUTPUTS
from mien.face.network.runtime import Batcher, Network
from mien.geometry.transforms import Window, as_complex, as_pairs

# Face window widths in pixels. Below the first, open eyelids are under two pixels apart.
MIN_WIDTH_FOR_EYES, MIN_WIDTH_FOR_EXPRESSION = 36, 18
EYE_VISIBLE_LOGIT, BROWS_VISIBLE_LOGIT, MOUTH_VISIBLE_LOGIT = 1.5, 1.5, 0.0
MAX_YAW_SINE = math.sin(math.radians(50))  # at a larger yaw, the nose occludes the far eye
MAX_APERTURE_ERROR, MAX_GAZE_ERROR = 0.05, math.radians(10)
MIN_GAZE_APERTURE = 0.1  # narrower lids hide the iris
# `frown` averages two log odds: that of au04, and this linear function of `brow_raise`.
FROWN_HEIGHT, FROWN_LOGIT_PER_HEIGHT = 0.21, 14.0
# The training captions are conservative. These log odds put the decision boundaries at 0.5.
CLOSURE_BIAS, SMILE_BIAS = 0.9, 0.6
PARTED_MOUTH_OPEN = 0.25  # the `mouth_open` at which au25, parted lips, is 1
LIP_WEIGHT = 0.7  # blended with the face network's lip points, whose errors differ
LEFT, RIGHT = 0, 1
_REPORTED_MOUTH_UNITS = [name for name in layout.MOUTH_UNITS if name in ACTION_UNIT_NAMES]


class PatchRequest(NamedTuple):
    """A patch that is queued for inference."""

    window: Window
    facing: complex
    get_output: Callable[[], np.ndarray]


class EyeMeasurement(NamedTuple):
    """The measures of one eye. `gaze` is encoded as in `EYE_OUTPUTS`, in the image's axes."""

    aperture: float = math.nan
    closure: float = math.nan
    au05: float = math.nan
    gaze: complex = 0j
    gaze_weight: float = 0.0  # the inverse variance of `gaze`; 0 if it is unknown


class FeatureExtractor:
    """Crops the face and its eyes immediately, and defers inference until a result is needed."""

    def __init__(self, expression_network: Network, eye_network: Network) -> None:
        executor = ThreadPoolExecutor(1)  # runs from the first full batch until garbage collection
        self._expression_batcher = Batcher(expression_network, executor)
        self._eye_batcher = Batcher(eye_network, executor)

    def submit_face(self, luma: np.ndarray, face: Face, window: Window) -> DeferredFace:
        """Queue the patches of `face`. The result has refined lid and lip points, and measures."""
        if window.width < MIN_WIDTH_FOR_EXPRESSION:
            return lambda: face
        facing = layout.compute_facing(face.rotation, window)
        eye_requests = self._submit_eyes(luma, as_complex(face.points).tolist(), window, facing)
        window = layout.compute_expression_window(face.points, window)
        patch = window.crop(luma, layout.EXPRESSION_PIXELS)
        request = PatchRequest(window, facing, self._expression_batcher.submit_patch(patch, facing))
        return partial(_add_features, face, request, eye_requests)

    def _submit_eyes(
        self, luma: np.ndarray, points: list[complex], face_window: Window, facing: complex
    ) -> dict[int, PatchRequest]:
        """Queue each eye that is in view, and return the requests by side."""
        if face_window.width < MIN_WIDTH_FOR_EYES:
            return {}
        requests = {}
        facings = -facing.conjugate(), facing
        for side, window in enumerate(layout.compute_eye_windows(points, face_window)):
            if facings[side].real < MAX_YAW_SINE and _is_inside_image(window.center, luma):
                patch = window.crop(luma, *layout.EYE_PIXELS)
                patch = patch[:, ::-1] if side == LEFT else patch
                get_output = self._eye_batcher.submit_patch(patch, facings[side])
                requests[side] = PatchRequest(window, facings[side], get_output)
        return requests


def _add_features(
    face: Face, expression_request: PatchRequest, eye_requests: dict[int, PatchRequest]
) -> Face:
    points = as_complex(face.points).copy()
    left, right = (_decode_eye(eye_requests.get(side), side, points) for side in (LEFT, RIGHT))
    signals = _decode_expression(expression_request, points) | _combine_eyes(left, right)
    openness = convert_aperture_to_openness(np.array([left.aperture, right.aperture])).tolist()
    return replace(
        face,
        points=as_pairs(points),
        openness=(openness[0], openness[1]),
        aperture=(left.aperture, right.aperture),
        smile=signals.pop("smile", math.nan),
        brow_raise=signals.pop("brow_raise", math.nan),
        mouth_open=signals.pop("mouth_open", math.nan),
        signals=signals,
    )


def _decode_eye(request: PatchRequest | None, side: int, points: np.ndarray) -> EyeMeasurement:
    """Decode the eye network's output. Updates `points` in place if the eye is visible."""
    if request is None:
        return EyeMeasurement()
    window, output = request.window, request.get_output()
    values = output.tolist()
    is_precise = values[EYE_OUTPUTS["log_aperture_error"]] < math.log(MAX_APERTURE_ERROR)
    if not is_precise or values[EYE_OUTPUTS["visibility_logit"]] <= EYE_VISIBLE_LOGIT:
        return EyeMeasurement()
    lid_points = output[EYE_OUTPUTS["points"]].view(complex)
    gaze = calibrate_gaze(complex(*values[EYE_OUTPUTS["gaze"]]), request.facing)
    if side == LEFT:
        lid_points, gaze = -lid_points.conjugate(), -gaze.conjugate()
    points[layout.EYES[side]] = window.center + window.axis * lid_points
    aperture = max(values[EYE_OUTPUTS["aperture"]], 0)
    gaze_error = math.exp(values[EYE_OUTPUTS["log_gaze_error"]])
    has_gaze = aperture >= MIN_GAZE_APERTURE and gaze_error < MAX_GAZE_ERROR
    closure = scalar_sigmoid(values[EYE_OUTPUTS["closure_logit"]] + CLOSURE_BIAS)
    au05 = scalar_sigmoid(values[EYE_OUTPUTS["au05_logit"]])
    gaze *= window.axis / window.width
    return EyeMeasurement(aperture, closure, au05, gaze, has_gaze / gaze_error**2)


def _combine_eyes(left: EyeMeasurement, right: EyeMeasurement) -> dict[str, float]:
    """Return the signals that the visible eyes share. An unknown signal has no key."""
    eyes = [eye for eye in (left, right) if not math.isnan(eye.aperture)]
    if not eyes:
        return {}
    signals = {
        "eye_closure": sum(eye.closure for eye in eyes) / len(eyes),
        "au05": sum(eye.au05 for eye in eyes) / len(eyes),
    }
    if total_weight := left.gaze_weight + right.gaze_weight:
        gaze = (left.gaze_weight * left.gaze + right.gaze_weight * right.gaze) / total_weight
        offset = cmath.rect(math.sin(abs(gaze)), cmath.phase(gaze))
        signals["gaze_pitch"] = math.degrees(math.asin(offset.imag))
        signals["gaze_yaw"] = math.degrees(math.atan2(-offset.real, math.cos(abs(gaze))))
    return signals


def _decode_expression(request: PatchRequest, points: np.ndarray) -> dict[str, float]:
    """Return the signals of the visible regions. Updates the lips in `points` in place."""
    window, output = request.window, request.get_output()
    outputs, values, signals = EXPRESSION_OUTPUTS, output.tolist(), {}
    logits = values[outputs["action_unit_logits"]]
    units = dict(zip(layout.EXPRESSION_UNITS, map(scalar_sigmoid, logits), strict=True))
    if values[outputs["brow_visibility_logit"]] > BROWS_VISIBLE_LOGIT:
        signals["brow_raise"] = _clip_to_unit(values[outputs["brow_raise"]])
        signals |= {name: units[name] for name in layout.BROW_UNITS}
        au04 = (units["au04_left"] + units["au04_right"]) / 2
        lowering = FROWN_LOGIT_PER_HEIGHT * (FROWN_HEIGHT - signals["brow_raise"])
        signals["frown"] = scalar_sigmoid((math.log(au04 / (1 - au04)) + lowering) / 2)
    if values[outputs["mouth_visibility_logit"]] > MOUTH_VISIBLE_LOGIT:
        signals["mouth_open"] = _clip_to_unit(values[outputs["mouth_open"]])
        signals["smile"] = scalar_sigmoid(values[outputs["smile_logit"]] + SMILE_BIAS)
        signals |= {name: units[name] for name in _REPORTED_MOUTH_UNITS}
        signals["au25"] = _clip_to_unit(signals["mouth_open"] / PARTED_MOUTH_OPEN)
        lip_points = window.center + window.axis * output[outputs["points"]].view(complex)
        points[ibug.MOUTH] += LIP_WEIGHT * (lip_points - points[ibug.MOUTH])
    return signals


def _is_inside_image(position: complex, luma: np.ndarray) -> bool:
    height, width = luma.shape
    return bool(0 <= position.real < width and 0 <= position.imag < height)


def _clip_to_unit(value: float) -> float:
    return min(max(value, 0.0), 1.0)
