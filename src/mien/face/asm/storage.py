"""Save and load active shape models. An array's key is COMPONENT.FIELD, as in `left.space.mean`."""

from dataclasses import fields
from functools import cache
from typing import Any

import cv2
import numpy as np

from mien import models
from mien.core import ibug
from mien.core.face import PART_KEYS, Face, Parts
from mien.core.settings import CHOICES, PathLike
from mien.face.asm.eyes import EyeGeometry, EyelidRegressor
from mien.face.asm.features import LEVELS, KernelMachine
from mien.face.asm.local_models import PROFILE_PIXELS, DescentMap, DescriptorExtractor, ProfileModel
from mien.face.asm.model import FRONTAL, VIEWS, ActiveShapeModel, View
from mien.geometry.shape_models import ShapeSpace
from mien.geometry.transforms import Window
from mien.io.archives import Arrays, load_archive, save_archive

KIND, FORMAT_VERSION = "active shape model", 2
# Larger arrays are stored as float16, or as int8 with a scale per column.
MAX_FLOAT32_SIZE, MAX_FLOAT16_SIZE = 2000, 12_000
FORMAT_1_TEXTURE_WEIGHT = 8.0
# The stored keys of each class's leading fields, in order.
FIELD_KEYS: dict[type, tuple[str, ...]] = {
    Parts: PART_KEYS,
    DescriptorExtractor: ("points", "mean", "axes"),
    KernelMachine: ("mean", "projection", "centres", "weights"),
    EyeGeometry: ("centres", "gauges", "lifts", "sizes"),
    ShapeSpace: ("mean", "bases"),
    ProfileModel: ("neighbours", "axes", "curvatures", "slopes"),
    DescentMap: ("inward", "from_shape", "outward", "constant"),
}


def save_model(model: ActiveShapeModel, path: PathLike, overwrite: bool = False) -> None:
    """Write `model` as a plain `.npz` archive."""
    arrays = _encode_array("reference", model.reference) | _encode_array("is_ibug", model.is_ibug)
    arrays |= _encode_array("judge", model.confidence_weights)
    arrays |= _encode_array("from_detector", model.window_in_box)
    for name, component in _list_components(model).items():
        for key, field in zip(FIELD_KEYS[type(component)], fields(component), strict=False):
            arrays |= _encode_array(f"{name}.{key}", getattr(component, field.name))
    save_archive(path, KIND, FORMAT_VERSION, arrays, overwrite)


def load_model(path: PathLike) -> ActiveShapeModel:
    """Read a model of any released format, and check that its arrays are consistent."""
    return load_archive(path, KIND, FORMAT_VERSION, _build_validated_model)


@cache
def load_bundled_model() -> ActiveShapeModel:
    """Return the bundled model of the 68 points."""
    return load_archive(models.WEIGHTS_DIRECTORY / "asm.npz", KIND, FORMAT_VERSION, _build_model)


def _list_components(model: ActiveShapeModel) -> dict[str, Any]:
    components: dict[str, Any] = {"parts": model.parts}
    components |= {f"describer{level}": model.extractors[level] for level in LEVELS}
    if model.view_classifier:
        components["classifier"] = model.view_classifier
    if regressor := model.eyelid_regressor:
        components |= {"eyes": regressor.geometry, "lids": regressor.machine}
    for name, view in model.views.items():
        components |= {f"{name}.space": view.space, f"{name}.profiles": view.profiles}
        components |= {f"{name}.descent{level}": view.descent_maps[level] for level in LEVELS}
    return components


def _encode_array(name: str, value: Any) -> Arrays:
    array = np.asarray(value)
    if array.dtype.kind != "f":
        return {name: array}
    if array.size > MAX_FLOAT16_SIZE:
        scale = (np.abs(array).max(-2, keepdims=True) / 127 + 1e-20).astype(np.float32)
        return {f"{name}.scale": scale, name: np.rint(array / scale).astype(np.int8)}
    return {name: array.astype(np.float16 if array.size > MAX_FLOAT32_SIZE else np.float32)}


def _decode_array(arrays: Arrays, name: str) -> np.ndarray:
    array = arrays[name]
    if f"{name}.scale" in arrays:
        array = array * arrays[f"{name}.scale"]
    return array.astype(np.float32, copy=False) if array.dtype.kind == "f" else array


def _build_component(arrays: Arrays, cls: Any, name: str) -> Any:
    return cls(*(_decode_array(arrays, f"{name}.{key}") for key in FIELD_KEYS[cls]))


def _build_model(arrays: Arrays) -> ActiveShapeModel:
    names = [name for name in VIEWS if name == FRONTAL or f"{name}.space.mean" in arrays]
    parts = Parts(*(tuple(map(int, arrays[f"parts.{key}"])) for key in PART_KEYS))
    regressor = None
    if parts.eyes:
        geometry = _build_component(arrays, EyeGeometry, "eyes")
        regressor = EyelidRegressor(geometry, _build_component(arrays, KernelMachine, "lids"))
    classifier = _build_component(arrays, KernelMachine, "classifier") if len(names) > 1 else None
    extractors = [_build_component(arrays, DescriptorExtractor, f"describer{i}") for i in LEVELS]
    return ActiveShapeModel(
        reference=_decode_array(arrays, "reference").astype(float),
        parts=parts,
        is_ibug=bool(arrays["is_ibug"]),
        views={name: _build_view(arrays, name) for name in names},
        view_classifier=classifier,
        extractors=extractors,
        eyelid_regressor=regressor,
        confidence_weights=_decode_array(arrays, "judge"),
        window_in_box=_decode_array(arrays, "from_detector"),
    )


def _build_view(arrays: Arrays, name: str) -> View:
    if arrays["format_version"] == 1:
        profiles = _migrate_format_1_profiles(arrays, f"{name}.profiles")
    else:
        profiles = _build_component(arrays, ProfileModel, f"{name}.profiles")
    maps = [_build_component(arrays, DescentMap, f"{name}.descent{level}") for level in LEVELS]
    return View(_build_component(arrays, ShapeSpace, f"{name}.space"), profiles, maps)


def _migrate_format_1_profiles(arrays: Arrays, name: str) -> ProfileModel:
    """Expand format 1's cost, the distances from a mean profile and texture, into a quadratic."""
    neighbors = _decode_array(arrays, f"{name}.neighbours")
    whitening = _decode_array(arrays, f"{name}.whitening")
    means = np.dstack([_decode_array(arrays, f"{name}.{key}") for key in ("profiles", "textures")])
    axes = np.zeros((*means.shape, means.shape[2]), np.float32)
    axes[:] = np.sqrt(FORMAT_1_TEXTURE_WEIGHT) * np.eye(means.shape[2])
    axes[..., :PROFILE_PIXELS, :PROFILE_PIXELS] = whitening
    linear_weights = -2 * (axes @ (axes.mT @ means[..., None]))[..., 0]
    return ProfileModel(neighbors, axes, np.ones_like(means), linear_weights)


def _build_validated_model(arrays: Arrays) -> ActiveShapeModel:
    for name, array in arrays.items():
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise ValueError(f"array {name!r} has values that are not finite")
    model = _build_model(arrays)
    point_count = len(model.reference)
    indices = np.concatenate([model.parts.nose_tip, *model.parts.eyes])
    if (model.is_ibug and point_count != ibug.POINT_COUNT) or (indices >= point_count).any():
        raise ValueError(f"its parts do not match its {point_count} points")
    if model.window_in_box.shape != (2, 2):
        raise ValueError(f"from_detector has shape {model.window_in_box.shape}, not (2, 2)")
    if model.view_classifier and model.view_classifier.weights.shape[1:] != (len(model.views),):
        raise ValueError(f"its classifier does not match its {len(model.views)} views")
    try:
        _run_smoke_test(model)
    except (cv2.error, ArithmeticError) as error:
        raise ValueError("it cannot be fitted") from error
    return model


def _run_smoke_test(model: ActiveShapeModel) -> None:
    """Run every component of `model` once, which raises if any array shapes are inconsistent."""
    luma, window = np.zeros((64, 64), np.uint8), Window(32 + 32j, 48)
    points = window.to_image(model.reference)
    for view in model.views:
        for feature in CHOICES["feature"]:
            local_model = model.get_local_model(view, feature)
            fitted_points = model.refine_points(luma, points, view, local_model, LEVELS, 1)
            model.predict_confidence(model.describe_fit(luma, fitted_points))
    model.classify_view(luma, points)
    if model.eyelid_regressor:
        face = Face(points, np.zeros(len(points)), np.eye(3), 1)
        model.eyelid_regressor.measure_eyes(luma, face, window)
        machine = model.eyelid_regressor.machine  # `measure_eyes` skips it under MIN_EYE_PIXELS
        machine(machine.mean[None])
