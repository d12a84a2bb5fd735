"""Synthetic clips with ground truth."""

import cv2
import numpy as np

from mien.appearance import follower
from mien.demo.scripts import ScriptedEvent, synthesize_motion
from mien.media.frame import Frame
from mien.media.video import Video
from mien.media.writing import write_video

RATE = 25
SCRIPT = (
    ScriptedEvent("blink", 0.4, 0.4),
    ScriptedEvent("nod", 1, 1, 10),
    ScriptedEvent("blink", 2.2, 0.4),
    ScriptedEvent("shake", 2.8, 1.1, 16),
)


def render_frames(puppet, script, count):
    poses, openness = synthesize_motion(script, np.arange(count) / RATE)
    pairs = zip(poses, openness, strict=True)
    return [puppet.render(pose, (value, value)) for pose, value in pairs]


def write_clip(path, images):
    frames = ((index / RATE, image) for index, image in enumerate(images))
    write_video(path, frames, RATE, crf=13)
    return path


def read_frames(path):
    with Video(path) as video:
        return list(video)


def track_images(model, images, thrifty=False):
    frames = (Frame.from_rgb(image, index, index / RATE) for index, image in enumerate(images))
    return list(map(follower(model, thrifty=thrifty).step, frames))


def compute_difference(first, second):
    return np.abs(first.astype(int) - second)


def warp_image(image, warp):
    size, border = image.shape[1::-1], cv2.BORDER_REPLICATE
    return cv2.warpAffine(image, warp[:2], size, flags=cv2.INTER_CUBIC, borderMode=border)


def make_random_warp(rng, center, pixels, degrees, scale):
    rotation, factor = rng.uniform(-degrees, degrees), 1 + rng.uniform(-scale, scale)
    warp = cv2.getRotationMatrix2D(center, rotation, factor)
    warp[:, 2] += rng.uniform(-pixels, pixels, 2)
    return np.vstack([warp, (0, 0, 1)])


def draw_ellipse(image, center, size, color):
    return cv2.ellipse(image.copy(), (center.tolist(), size, 0), color, cv2.FILLED)


def make_texture(seed):
    noise = cv2.GaussianBlur(np.random.default_rng(seed).normal(size=(240, 320, 3)), (0, 0), 4)
    return (128 + 45 * noise / noise.std()).clip(0, 255).astype(np.uint8)


def render_object_frames(count, seed):
    """Return randomly warped images of a texture with a spot, the warps and the spot's levels."""
    rng = np.random.default_rng(seed)
    warps = [np.eye(3)] + [make_random_warp(rng, (160, 120), 22, 20, 0.2) for _ in range(count - 1)]
    levels = rng.uniform(40, 220, count)
    cards = [
        cv2.circle(make_texture(0), (160, 120), 9, (level,) * 3, -1) for level in levels.tolist()
    ]
    return list(map(warp_image, cards, warps, strict=True)), np.array(warps), levels
