"""Separate the person from the static background that a model is rendered on."""

from dataclasses import replace

import cv2
import numpy as np

from mien.appearance.canvas import Canvas
from mien.appearance.model import CHIN, Body
from mien.appearance.training_frames import dilate_mask, downscale_image
from mien.subspace.solver import Parameters
from mien.subspace.warps import (
    build_pixel_grid,
    build_resize_transform,
    build_scaling,
    compute_corners,
    remap_image,
    resample_image,
    warp_points,
)

# Lengths are in widths of the face.
BODY_MARGINS = np.array([[1.4, 0.5], [1.4, 2.2]])  # around the canvas: left, top; right, bottom
IMAGE_MARGIN = 0.6
SEGMENTATION_WIDTH = 64  # face width in pixels during GrabCut
# A person's horizontal half-extent at each of `HEIGHTS` below the chin.
HEIGHTS = [-2.1, -1.8, -1.5, -1.3, -0.8, -0.2, 0.1, 0.35, 0.5, 0.8]
CERTAIN_EXTENT = [-1, -1, 0, 0.35, 0.45, 0.15, 0.2, 0.25, 0.5, 0.7]
PROBABLE_EXTENT = [0, 0.55, 0.75, 0.8, 0.8, 0.7, 1.2, 1.5, 1.6, 1.6]
POSSIBLE_EXTENT = [0.4, 0.8, 1.0, 1.1, 1.2, 1.5, 2.0, 3.0, 3.0, 3.0]
SKULL_CENTER, SKULL_RADIUS = -0.8, 0.8  # bounds the top of a head that the image crops
RESIDUAL_RATIO, RESIDUAL_MARGIN = 2, 4  # by which one residual must exceed the other
View = tuple[np.ndarray, Parameters]  # a full frame and the model's parameters in it

# Margins at the hair, cheeks and shoulders that are not used as background, in face widths: for the
# first view, whose outline is segmented, and for the others, where it is predicted.
EXCLUSION_MARGINS = (0.08, 0.05, 0.03), (0.1, 0.05, 0.3)
INPAINTING_SIZE = 320


def separate_body(canvas: Canvas, views: list[View], mean: np.ndarray) -> tuple[Body, Body]:
    """Segment the person in the first view. Return that, and a version with `mean` as its head.

    The other views determine which pixels move with the head.
    """
    assert canvas.landmarks
    (image, head), width = views[0], canvas.landmarks.width
    image_corners = warp_points(compute_corners(image.shape), np.linalg.inv(head.transform))
    size = np.array(canvas.shape[::-1])
    margin, (before, after) = IMAGE_MARGIN * width, BODY_MARGINS * width
    low = np.clip(image_corners.min(0) - margin, -before, 0).astype(int)
    high = np.clip(image_corners.max(0) + margin, size, size + after).astype(int)
    positions = build_pixel_grid(tuple(high - low)[::-1]) + low.astype(np.float32)
    body = Body(canvas, np.zeros(0), np.zeros(0), -low)

    scale = SEGMENTATION_WIDTH / width
    coarse = cv2.resize(positions, None, fx=scale, fy=scale)
    labels, is_extendable = _initialize_labels(body, views, coarse)
    in_image = cv2.transform(coarse, head.transform[:2])
    image_size = np.array(image.shape[1::-1], np.float32)
    is_outside = ((in_image < 0) | (in_image > image_size)).any(2)
    labels[is_outside] = cv2.GC_BGD
    to_labels = build_resize_transform(positions.shape, labels.shape) @ build_scaling(1, -low)
    to_labels = to_labels @ np.linalg.inv(head.transform)
    at_edge = cv2.transform(in_image.clip(0.02 * image_size, 0.98 * image_size), to_labels[:2])
    mixtures = np.zeros((2, 1, 65))  # GrabCut's background and foreground color models

    def segment_body(colors: np.ndarray, iterations: int, mode: int) -> Body:
        pixels = cv2.resize(colors.clip(0, 255), labels.shape[::-1], interpolation=cv2.INTER_AREA)
        # separates dark hair from a dark room
        pixels = (16 * np.sqrt(pixels)).astype(np.uint8)
        pixels[is_outside] = 255, 0, 255
        cv2.grabCut(pixels, labels, None, *mixtures, iterations, mode)
        # Outside the image, replicate the labels at its border.
        border_labels = remap_image(labels, at_edge, cv2.INTER_NEAREST)
        extended = np.where(is_outside & is_extendable, border_labels, labels)
        return replace(body, colors=colors, opacity=_compute_opacity(extended, positions.shape[:2]))

    cv2.setRNGSeed(0)
    view_colors = _sample_view(image, head, body, positions).astype(np.float32)
    view_body = segment_body(view_colors, 3, cv2.GC_INIT_WITH_MASK)
    colors = view_body.colors.copy()
    colors[body.canvas_box] += canvas.outline[..., None] * (mean - colors[body.canvas_box])
    # The mean's outline may be slightly smaller than this view's. Only that band may be removed.
    labels[labels == cv2.GC_PR_BGD] = cv2.GC_BGD
    labels[~dilate_mask(labels == cv2.GC_BGD, 0.06 * SEGMENTATION_WIDTH)] = cv2.GC_FGD
    return view_body, segment_body(colors, 1, cv2.GC_EVAL_FREEZE_MODEL)


def _sample_view(
    image: np.ndarray, head: Parameters, body: Body, positions: np.ndarray
) -> np.ndarray:
    """Sample `image` at canvas `positions`, assuming that they all move with the head."""
    bends = body.canvas.bends
    flow = remap_image(bends.compute_field(head.bend), cv2.transform(positions, bends.to_mesh[:2]))
    bent = positions + body.compute_head_weights(positions)[..., None] * flow
    warped = cv2.transform(bent, head.transform[:2])
    step = float(np.linalg.norm(warped[0, 1] - warped[0, 0]))
    return remap_image(cv2.GaussianBlur(image, (0, 0), 0.35 * step), warped, cv2.INTER_CUBIC)


def _initialize_labels(
    body: Body, views: list[View], positions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return GrabCut's initial labels, and where the person may extend outside the image."""
    assert body.canvas.landmarks
    points, width = body.canvas.landmarks.points, body.canvas.landmarks.width
    dx = np.abs(positions[..., 0] - points[:17, 0].mean()) / width
    dy = (positions[..., 1] - points[CHIN, 1]) / width
    probable = dx < np.interp(dy, HEIGHTS, PROBABLE_EXTENT)
    labels = np.full(dx.shape, cv2.GC_BGD, np.uint8)
    labels[dx < np.interp(dy, HEIGHTS, POSSIBLE_EXTENT)] = cv2.GC_PR_BGD
    labels[probable] = cv2.GC_PR_FGD

    reference, first_head = _sample_view(*views[0], body, positions), views[0][1]
    residuals = []
    for image, head in views:
        patches = (_sample_view(image, warp, body, positions) for warp in (head, first_head))
        differences = (cv2.absdiff(patch, reference).max(2) for patch in patches)
        residuals.append([cv2.blur(difference, (3, 3)) for difference in differences])
    head_residual, static_residual = np.median(residuals, 0)
    is_moving = ~dilate_mask(static_residual <= RESIDUAL_RATIO * head_residual + RESIDUAL_MARGIN, 2)
    labels[is_moving & probable & (dy > -1.5)] = cv2.GC_FGD
    is_static = head_residual > RESIDUAL_RATIO * static_residual + RESIDUAL_MARGIN
    labels[is_static & (dy < 0) & (dx > 0.5)] = cv2.GC_BGD

    face = remap_image(body.canvas.masks.max(0).astype(np.uint8), positions)
    labels[~dilate_mask(face == 0, 0.1 * SEGMENTATION_WIDTH)] = cv2.GC_FGD
    labels[dx < np.interp(dy, HEIGHTS, CERTAIN_EXTENT)] = cv2.GC_FGD
    labels[0, 0] = cv2.GC_BGD  # GrabCut requires both classes
    return labels, np.hypot(dx, dy - SKULL_CENTER) * (dy < SKULL_CENTER) < SKULL_RADIUS


def _compute_opacity(labels: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Keep the components that contain certain foreground, fill holes and feather the edge."""
    _, components = cv2.connectedComponents(labels & 1)
    foreground = np.isin(components, components[labels == cv2.GC_FGD]).astype(np.uint8)
    contours, _ = cv2.findContours(foreground, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
    filled = np.pad(cv2.drawContours(foreground, contours, -1, 1, cv2.FILLED)[2:-2, 2:-2], 2)
    blurred = cv2.resize(cv2.GaussianBlur(filled.astype(np.float32), (0, 0), 1), shape[::-1])
    return np.rint(255 * (2 * blurred - 0.4).clip(0, 1)).astype(np.uint8)


def sort_views(views: list[View]) -> list[View]:
    """Sort views by distance from the median, so that the first is neutral and unoccluded."""
    downscaled = np.array([downscale_image(image, 64)[0] for image, _ in views])
    distances = np.abs(downscaled - np.median(downscaled, 0)).mean((1, 2, 3)) + 0.1
    deformations = np.array([np.square(head.bend[:4]).sum() for _, head in views])
    return [views[row] for row in np.argsort(distances / np.median(distances) + deformations / 8)]


def estimate_background(views: list[View], body: Body) -> np.ndarray:
    """Return the first view with the body replaced from other views, or else inpainted."""
    scene, base_transform = views[0][0].copy(), views[0][1].transform
    tight = loose = body.opacity > 127
    if face := body.canvas.landmarks:
        rows = np.arange(len(tight))[:, None] - body.origin[1]
        heights = face.points[[0, 3, 6], 1]
        margins = (face.width * np.interp(rows, heights, widths) for widths in EXCLUSION_MARGINS)
        tight, loose = (dilate_mask(body.opacity > 127, margin) for margin in margins)

    def warp_mask(mask: np.ndarray, transform: np.ndarray) -> np.ndarray:
        to_body = build_scaling(1, body.origin) @ np.linalg.inv(transform)
        return resample_image(mask.view(np.uint8), to_body, scene.shape, 0) > 0

    hole = warp_mask(tight, base_transform)
    warps = [(head.transform, body.compute_transform(head, base_transform)) for _, head in views]
    occluded = np.array([warp_mask(loose, head) | warp_mask(loose, torso) for head, torso in warps])
    view_counts = len(views) - occluded.sum(0)
    observed = hole & (view_counts >= 2)
    colors = np.array([image[observed] for image, _ in views])
    colors[occluded[:, observed]] = 255
    median_rows = (view_counts[observed] - 1) // 2
    scene[observed] = np.sort(colors, 0)[median_rows, np.arange(observed.sum())]

    unobserved = (hole & ~observed).astype(np.float32)
    downscaled, _ = downscale_image(scene, INPAINTING_SIZE)
    gap = cv2.resize(unobserved, downscaled.shape[1::-1], interpolation=cv2.INTER_AREA) > 0
    gap = dilate_mask(gap, 3)  # prevents hair at the border from being smeared inward
    filled = cv2.inpaint(downscaled, gap.astype(np.uint8), 3, cv2.INPAINT_TELEA)
    interior = ~dilate_mask(~gap, 6)
    filled[interior] = cv2.blur(filled, (15, 15))[interior]  # hides inpainting seams
    alpha = np.minimum(2 * cv2.blur(unobserved, (3, 3)), 1)
    return cv2.blendLinear(scene, cv2.resize(filled, scene.shape[1::-1]), 1 - alpha, alpha)
