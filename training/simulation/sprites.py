"""Draw occluder sprites: hands and objects."""

import cmath
from random import Random

import cv2
import numpy as np

SPRITE_SIZE = 160
SPRITE_SPAN = 1.6  # a sprite's width, in widths of the face's window
SPRITES_PER_TYPE = 600
_PIXELS_PER_UNIT = SPRITE_SIZE / SPRITE_SPAN


def draw_sprites() -> np.ndarray:
    """Return (sprites, 3, height, width) uint8: shading, opacity and cast shadow. Hands first."""
    random = Random(0)
    sprites = [_draw_hand(random) for _ in range(SPRITES_PER_TYPE)]
    sprites += [_draw_object(random) for _ in range(SPRITES_PER_TYPE)]
    return np.array([(shading, mask, cv2.blur(mask, (13, 13))) for shading, mask in sprites])


def _draw_hand(random: Random) -> tuple[np.ndarray, np.ndarray]:
    """Draw a forearm, a palm and five fingers, open or in a fist, pointing up."""
    shading = np.full((SPRITE_SIZE, SPRITE_SIZE), 130, np.uint8)
    mask = np.zeros_like(shading)
    contrast, splay_radians = random.uniform(0.1, 0.6), random.uniform(0, 1) ** 2 * 0.3
    length_scale, bend_radians = random.choice((0.3, 0.6, 1, 1)), random.gauss(0, 0.35)
    finger_width = random.uniform(0.065, 0.105)

    def draw_limb(joints: list[complex], thickness: float, contrast: float = contrast) -> None:
        line = [np.int32([_to_pixel(joint) for joint in joints])]
        cv2.polylines(mask, line, False, 255, round(thickness * _PIXELS_PER_UNIT), cv2.LINE_AA)
        base_level = random.uniform(190, 215)
        for fraction in (1, 0.8, 0.55, 0.3):
            level = base_level * (1 - contrast * fraction**3)
            line_width = max(round(fraction * thickness * _PIXELS_PER_UNIT), 1)
            cv2.polylines(shading, line, False, level, line_width)

    draw_limb([0.45j, 1j + random.gauss(0, 0.2)], 0.33)
    for finger in random.sample(range(4), 4):
        root = (finger - 1.5) * finger_width + 0.12j
        length = random.uniform(0.38, 0.5) * (1 if random.random() < 0.2 else length_scale)
        radians = (finger - 1.5) * splay_radians + random.gauss(0, 0.05)
        segment = -1j * cmath.rect(length / 2, radians)
        tip = root + segment + segment * cmath.rect(1, bend_radians)
        draw_limb([root, root + segment, tip], finger_width * 1.05)
        cv2.circle(shading, _to_pixel(root + segment), 3, random.uniform(160, 220), 1)
        cv2.circle(shading, _to_pixel(tip), 3, random.uniform(170, 240), -1)
    side = random.choice((-1, 1))
    draw_limb([0.4j + side * 0.15, 0.2j + side * 0.26, side * random.uniform(0.2, 0.45)], 0.12)
    draw_limb([0.28j, 0.4j], 0.42, contrast / 5)
    return cv2.GaussianBlur(shading, (0, 0), random.uniform(0.5, 1.3)), mask


def _draw_object(random: Random) -> tuple[np.ndarray, np.ndarray]:
    """Draw a rectangle (a book), an ellipse (a cup or a head), a line (a pen) or hair."""
    mask, selector = np.zeros((SPRITE_SIZE, SPRITE_SIZE), np.uint8), random.random()
    center = (SPRITE_SIZE / 2, SPRITE_SIZE / 2)
    size = tuple(random.uniform(0.25, 1.2) * _PIXELS_PER_UNIT for _ in range(2))
    if selector < 0.45:
        cv2.fillConvexPoly(mask, np.int32(cv2.boxPoints((center, size, 0))), 255)
    elif selector < 0.8:
        cv2.ellipse(mask, (center, size, 0), 255, -1, cv2.LINE_AA)
    elif selector < 0.9:
        cv2.line(mask, _to_pixel(-0.1j), _to_pixel(0.7j), 255, random.randint(2, 14), cv2.LINE_AA)
    else:
        for _ in range(random.randint(5, 40)):
            root = random.gauss(0, 0.1) - 0.5j
            tip = root + random.gauss(0, 0.08) + random.uniform(0.4, 0.9) * 1j
            opacity = random.uniform(120, 255)
            cv2.line(mask, _to_pixel(root), _to_pixel(tip), opacity, 1, cv2.LINE_AA)
    return np.full_like(mask, 200), mask


def _to_pixel(position: complex) -> tuple[int, int]:
    offset = position * _PIXELS_PER_UNIT
    return round(SPRITE_SIZE / 2 + offset.real), round(SPRITE_SIZE / 2 + offset.imag)
