"""Render a model's parameters as images, and its modes as a contact sheet."""

from collections.abc import Iterable, Iterator
from itertools import batched, groupby, repeat
from operator import itemgetter

import cv2
import numpy as np

from mien.appearance.canvas import SHARED
from mien.appearance.model import Model
from mien.geometry.transforms import compute_bounding_box, compute_fill_transform
from mien.subspace.solver import Parameters
from mien.subspace.warps import (
    build_pixel_grid,
    build_scaling,
    compute_scale,
    remap_image,
    resample_image,
    warp_points,
)

CELL_SIZE = 6  # pixels between evaluations of the warp, which is smooth
BATCH_SIZE = 8  # frames per batch; rendering is bound by the memory traffic of the modes
TimedParameters = tuple[float, Parameters | None]

SHEET_MODE_COUNT = 6
AMPLITUDE = 2.5  # standard deviations
TILE_WIDTH, GAP, CAPTION_HEIGHT = 132, 4, 22


class Painter:
    """Renders `model` over its static background, in images of `shape` (height, width)."""

    def __init__(self, model: Model, shape: tuple[int, ...]) -> None:
        self._model, body = model, model.body
        to_image = compute_fill_transform(model.scene_shape, shape)
        self._base_transform = to_image @ model.base_transform
        self._scene = resample_image(model.scene, np.linalg.inv(to_image), shape, None)
        colors = body.colors.clip(0, 255).round().astype(np.uint8)
        self._foreground = np.dstack([colors, body.opacity])
        self._canvas = self._foreground[body.canvas_box]
        opaque = cv2.findNonZero(body.opacity) if body.opacity.any() else np.zeros((1, 2), int)
        self._hull = cv2.convexHull(opaque).reshape(-1, 2) - body.origin
        self._hull_flows = model.canvas.bends.sample_flows(self._hull).transpose(1, 2, 0)
        self._hull_weights = (
            body.compute_head_weights(self._hull)[:, None] if body.is_articulated else 1
        )

    def paint(self, parameters: Parameters | None) -> np.ndarray:
        """Return a (height, width, 3) `uint8` RGB image, black if `parameters` is None."""
        return next(self.film([(0, parameters)]))[1]

    def film(self, frames: Iterable[TimedParameters]) -> Iterator[tuple[float, np.ndarray]]:
        """Yield (time, image) for (time, parameters) pairs. Reads ahead, to render in batches.

        Consecutive frames with the same `Parameters` object yield the same array.
        """
        runs = ((key, [time for time, _ in run]) for key, run in groupby(frames, itemgetter(1)))
        for batch in batched(runs, BATCH_SIZE, strict=False):
            coefficients = [parameters.coefficients for parameters, _ in batch if parameters]
            faces = iter(self._model.draw(np.reshape(coefficients, (-1, self._model.size))))
            for parameters, times in batch:
                if parameters:
                    image = self._composite_face(next(faces), parameters)
                else:
                    image = np.zeros_like(self._scene)
                yield from zip(times, repeat(image))

    def _composite_face(self, face: np.ndarray, head: Parameters) -> np.ndarray:
        image, scale = self._scene.copy(), compute_scale(head.transform)
        if not 1e-3 < scale < 1e4:
            return image
        face = cv2.convertScaleAbs(cv2.threshold(face, 0, 0, cv2.THRESH_TOZERO)[1])
        cv2.mixChannels([face], [self._canvas], [0, 0, 1, 1, 2, 2])
        foreground = self._foreground
        if scale < 0.7:
            foreground = cv2.GaussianBlur(foreground, (0, 0), min(0.4 / scale, 8))

        body = self._model.body.compute_transform(head, self._base_transform)
        with_head = warp_points(self._hull + self._hull_flows @ head.bend, head.transform)
        with_body = warp_points(self._hull, body)
        hull = with_body + self._hull_weights * (with_head - with_body)
        left, top, right, bottom = compute_bounding_box(hull, 8 * scale, image.shape)
        window = image[top:bottom, left:right]
        positions = self._compute_remap(head, body, np.array([left, top]), window.shape)
        warped = cv2.remap(foreground, positions, None, cv2.INTER_LINEAR)
        opacity = cv2.cvtColor(cv2.extractChannel(warped, 3), cv2.COLOR_GRAY2RGB)
        warped = cv2.multiply(cv2.cvtColor(warped, cv2.COLOR_RGBA2RGB), opacity, scale=1 / 255)
        cv2.add(warped, cv2.multiply(window, cv2.bitwise_not(opacity), scale=1 / 255), window)
        return image

    def _compute_remap(
        self, head: Parameters, body: np.ndarray, corner: np.ndarray, shape: tuple[int, ...]
    ) -> np.ndarray:
        """Return the foreground position of each pixel of the window at `corner`."""
        height, width, _ = shape
        bends = self._model.canvas.bends
        cells = build_pixel_grid((height // CELL_SIZE + 3, width // CELL_SIZE + 3))
        to_image = build_scaling(CELL_SIZE, corner - (CELL_SIZE + 1) / 2)
        positions = cv2.transform(cells, np.linalg.solve(head.transform, to_image)[:2])
        positions += remap_image(
            bends.compute_inverse_field(head.bend), cv2.transform(positions, bends.to_mesh[:2])
        )
        if self._model.body.is_articulated:
            on_body = cv2.transform(cells, np.linalg.solve(body, to_image)[:2])
            weights = self._model.body.compute_head_weights(positions)
            positions = on_body + cv2.merge([weights, weights]) * (positions - on_body)
        positions = cv2.transform(positions, build_scaling(1, self._model.body.origin)[:2])
        positions = cv2.resize(positions, None, fx=CELL_SIZE, fy=CELL_SIZE)
        return positions[CELL_SIZE : CELL_SIZE + height, CELL_SIZE : CELL_SIZE + width]


def mode_sheet(model: Model) -> np.ndarray:
    """Return a `uint8` RGB image with two rows per region: the mean minus and plus each mode."""
    masks = dict(zip(model.canvas.names, model.canvas.masks, strict=True))
    masks[SHARED] = model.canvas.masks.max(0)
    blocks = [_render_modes(model, name, rank, masks[name]) for name, rank in model.ranks.items()]
    return np.vstack(blocks)


def _render_modes(model: Model, name: str, rank: int, mask: np.ndarray) -> np.ndarray:
    x, y, width, height = cv2.boundingRect(mask.astype(np.uint8))
    scale = min(TILE_WIDTH / width, 2 * TILE_WIDTH / height)
    size = np.ceil(scale * np.array([width, height]) - 1e-6).astype(int)
    sheet_width = GAP + (SHEET_MODE_COUNT + 1) * (TILE_WIDTH + GAP)
    block = np.full((CAPTION_HEIGHT + 2 * (size[1] + GAP), sheet_width, 3), 255, np.uint8)

    def draw_tile(column: int, row: int, coefficients: np.ndarray) -> None:
        rendered = model.draw(coefficients)[y : y + height, x : x + width]
        tile = cv2.resize(rendered, size, interpolation=cv2.INTER_CUBIC)
        top, left = CAPTION_HEIGHT + row * (size[1] + GAP), GAP + column * (TILE_WIDTH + GAP)
        block[top : top + size[1], left : left + size[0]] = tile.clip(0, 255)

    draw_tile(0, 0, np.zeros(model.size))
    for column, unit in enumerate(np.eye(model.size)[model.parts[name]][:SHEET_MODE_COUNT], 1):
        draw_tile(column, 0, -AMPLITUDE * unit)
        draw_tile(column, 1, AMPLITUDE * unit)
    mode_count = min(rank, SHEET_MODE_COUNT)
    caption = f"{mode_count} of {rank} modes at -{AMPLITUDE} and +{AMPLITUDE} deviations"
    style = cv2.FONT_HERSHEY_SIMPLEX, 0.45, (30, 30, 30), 1, cv2.LINE_AA
    cv2.putText(block, f"{name}: the mean, then {caption}", (GAP, CAPTION_HEIGHT - 6), *style)
    return block
