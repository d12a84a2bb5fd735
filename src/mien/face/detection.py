"""Create a landmark backend, confirm its face proposals, and find the faces in one image."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import cv2
import numpy as np

from mien.core.errors import MienError, warn
from mien.core.face import Face
from mien.core.settings import PathLike, Settings
from mien.face.backend import LandmarkBackend, LandmarkFitter
from mien.geometry.transforms import Window

MAX_FACES = 64
MIN_CLOSE_UP_FRACTION = 0.3  # window width over the image's geometric mean side
# In window widths. Closer windows are duplicates; the second limit is for opposite orientations.
DUPLICATE_DISTANCE, INVERTED_DUPLICATE_DISTANCE = 0.35, 0.7
# A mouth and a chin can resemble a small face. One inside a larger face needs this confidence.
NESTED_CONFIDENCE, NESTED_WIDTH_RATIO = 0.99, 1.5
EYE_LINE_OFFSET = 0.18  # above the window's center

type Detection = tuple[LandmarkFitter, Face]


def create_backend(settings: Settings, is_still_image: bool = False) -> LandmarkBackend:
    """Return a new backend for one video, or for one still image."""
    backend: LandmarkBackend
    eyelid_geometry = None
    if settings.method == "network":
        from mien.face.network.backend import NetworkBackend

        backend = NetworkBackend(is_still_image)
    else:
        from mien.face.asm.backend import AsmBackend, BoxedAsmBackend
        from mien.face.asm.storage import load_bundled_model, load_model

        model = load_bundled_model() if settings.model is None else load_model(settings.model)
        if settings.box:
            backend = BoxedAsmBackend(model, settings.feature, settings.box)
        else:
            backend = AsmBackend(model, settings.feature)
        eyelid_geometry = model.eyelid_regressor.geometry if model.eyelid_regressor else None
    if settings.rules == "paper" and backend.parts.eyes:
        from mien.face.asm.eyes import EyeAutomatonBackend

        return EyeAutomatonBackend(backend, eyelid_geometry)
    return backend


def convert_to_luma(rgb: np.ndarray) -> np.ndarray:
    """Validate the image `rgb`, and return its luma channel."""
    rgb = np.asarray(rgb)
    has_image_shape = rgb.ndim == 2 or (rgb.ndim == 3 and rgb.shape[2] in (3, 4))
    if rgb.dtype != np.uint8 or not rgb.size or not has_image_shape:
        actual = f"{rgb.dtype} of shape {rgb.shape}"
        raise MienError(f"expected a uint8 image of shape (height, width, 3), not {actual}")
    return rgb if rgb.ndim == 2 else cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY)


def find_faces(
    rgb: np.ndarray,
    method: str = Settings.method,
    model: PathLike | None = None,
    box: tuple[float, float, float, float] | None = None,
    feature: str = Settings.feature,
    small_faces: bool = False,
) -> list[Face]:
    """Detect and measure the faces in one image.

    Parameters
    ----------
    rgb : ndarray of uint8, shape (height, width, 3) or (height, width)
        An RGB or greyscale image.
    method, model, box, feature
        As in `mien.analyze`.
    small_faces : bool
        Always scan for faces under about a tenth of the image's mean side, which takes several
        times as long. By default the network skips that scan if it finds only close-ups.

    Returns
    -------
    list of Face
        At most 64 faces, by descending confidence. A `MienWarning` is issued if there are more.
    """
    luma = convert_to_luma(rgb)
    settings = Settings(method=method, model=model, box=box, feature=feature)
    backend = create_backend(settings, is_still_image=True)
    windows: list[Window] = []
    detections = []
    with limit_opencv_threads():
        if method == "network" and not small_faces:  # the ASM's quick scan misses turned faces
            proposals = backend.propose_windows(luma, thorough=False)
            detections += confirm_proposals(backend, luma, proposals, windows)
        min_width = min((window.width for window in windows), default=0)
        if min_width < MIN_CLOSE_UP_FRACTION * math.sqrt(luma.size):
            proposals = backend.propose_windows(luma, thorough=True)
            detections += confirm_proposals(backend, luma, proposals, windows)
        deferred_faces = [
            fitter.measure_features(luma, face, window)
            for (fitter, face), window in zip(detections, windows, strict=True)
        ]
    faces = [get_face() for get_face in deferred_faces]
    if len(faces) > MAX_FACES:
        warn("the image", f"has more than {MAX_FACES} faces; crop it to find the others")
    return sorted(faces, key=lambda face: -face.confidence)[:MAX_FACES]


def confirm_proposals(
    backend: LandmarkBackend,
    luma: np.ndarray,
    proposals: Iterable[Window],
    face_windows: list[Window],
) -> list[Detection]:
    """Fit the `proposals` that are not in `face_windows`, and append each new face's window there.

    Stops at `MAX_FACES + 1` windows, so that the caller can detect the overflow.
    """
    detections = []
    for proposal in proposals:
        if len(face_windows) > MAX_FACES or is_duplicate(proposal, face_windows):
            continue
        if detection := _fit_proposal(backend, luma, proposal):
            window = backend.compute_window(detection[1].points)
            if detection[1].confidence < NESTED_CONFIDENCE and _is_nested(window, face_windows):
                continue
            if is_in_image(window, luma) and not is_duplicate(window, face_windows):
                face_windows.append(window)
                detections.append(detection)
    return detections


def _fit_proposal(backend: LandmarkBackend, luma: np.ndarray, proposal: Window) -> Detection | None:
    """Fit `proposal`. Retry an inverted fit upright: eyes and forehead can match upside down."""
    detection = backend.initialize_fitter(luma, proposal)
    if detection is None:
        return None
    center, axis = backend.compute_window(detection[1].points)
    if axis.real >= 0:
        return detection
    upright = backend.initialize_fitter(luma, Window(center - 2j * EYE_LINE_OFFSET * axis, -axis))
    return upright if upright and upright[1].confidence > detection[1].confidence else detection


def _is_nested(window: Window, face_windows: list[Window]) -> bool:
    """Return whether the center of `window` is inside a much larger one of `face_windows`."""
    return any(
        face_window.width > NESTED_WIDTH_RATIO * window.width and window.is_near(face_window, 0.5)
        for face_window in face_windows
    )


def is_in_image(window: Window, luma: np.ndarray) -> bool:
    """Return whether at least about half of `window` is inside `luma`."""
    height, width = luma.shape
    x, y, margin = window.center.real, window.center.imag, 0.1 * window.width
    return -margin < x < width + margin and -margin < y < height + margin


def is_duplicate(window: Window, face_windows: list[Window]) -> bool:
    """Return whether `window` is on the same face as any of `face_windows`."""
    return any(is_same_face(window, face_window) for face_window in face_windows)


def is_same_face(first: Window, second: Window) -> bool:
    """Return whether two windows are on the same face, possibly in opposite orientations."""
    is_inverted = (first.axis / second.axis).real < 0
    return first.is_near(second, INVERTED_DUPLICATE_DISTANCE if is_inverted else DUPLICATE_DISTANCE)


@contextmanager
def limit_opencv_threads() -> Iterator[None]:
    """Use one OpenCV thread. On small patches, waking threads costs more than the work."""
    thread_count = cv2.getNumThreads()
    cv2.setNumThreads(1)
    try:
        yield
    finally:
        cv2.setNumThreads(thread_count)
