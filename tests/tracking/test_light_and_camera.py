"""Changes of illumination, focus and camera pose are not reported as facial events."""

import cv2
import numpy as np
import pytest
import skimage.data
from support.scenes import compose_scene, crop_heads, detect_event_types, track_images

from mien.demo.scripts import ScriptedEvent, render_script

TIME = np.arange(90) / 30


@pytest.fixture(scope="module")
def nod_images(puppet):
    return [rgb for _, rgb in render_script(puppet, [ScriptedEvent("nod", 1.2, 1, 6, 2)], TIME)]


def rotate_image(rgb, degrees, scale=1.0):
    transform = cv2.getRotationMatrix2D((rgb.shape[1] / 2, len(rgb) / 2), -degrees, scale)
    return cv2.warpAffine(rgb, transform, rgb.shape[1::-1], borderMode=cv2.BORDER_REPLICATE)


@pytest.mark.parametrize(
    "gain",
    [
        pytest.param(lambda time, rows: 0.85 + 0.15 * np.sin(50 * time + rows / 15), id="bands"),
        pytest.param(lambda time, rows: (1, 0.4, 0.7)[int(time / 0.45) % 3], id="exposure"),
    ],
)
def test_illumination_changes_neither_add_nor_hide_events(nod_images, gain):
    rows = np.arange(len(nod_images[0]))[:, None, None]
    images = (np.uint8(rgb * gain(time, rows)) for time, rgb in zip(TIME, nod_images, strict=True))
    tracks = track_images(images, 30)
    assert (tracks.stretch == 0).all()
    assert detect_event_types(tracks) == ["nod"]


@pytest.mark.parametrize("degrees", [50, -90, 180])
def test_nod_is_detected_at_any_roll(nod_images, degrees):
    tracks = track_images((rotate_image(rgb, degrees) for rgb in nod_images), 30)
    assert (tracks.stretch == 0).all()
    assert detect_event_types(tracks) == ["nod"]


def test_nod_is_detected_with_the_mouth_cropped(puppet, nod_images):
    tracks = track_images((rgb[: round(puppet.points[33, 1]) + 2] for rgb in nod_images), 30)
    assert (tracks.stretch[tracks.time > 0.3] == 0).all()  # half a face may take a few scans
    assert detect_event_types(tracks) == ["nod"]


def test_defocus_masks_eyes_and_adds_no_event(puppet):
    sigmas = 3 * np.sin(np.pi * TIME / 0.8) ** 8 * (TIME > 0.8) + 0.01
    tracks = track_images(
        (cv2.GaussianBlur(puppet.portrait, (0, 0), sigma) for sigma in sigmas), 30
    )
    assert (tracks.stretch == 0).all()
    assert np.isnan(tracks.openness[sigmas > 2.5]).all()
    assert not np.isnan(tracks.openness[sigmas < 0.3]).any()
    assert detect_event_types(tracks) == []


def test_camera_roll_is_measured_and_is_not_a_tilt(nod_images):
    roll = 12 * np.sin(np.pi * np.clip(TIME - 0.3, 0, 2.2) / 2.2) ** 2
    tracks = track_images(
        (rotate_image(*pair, scale=1.1) for pair in zip(nod_images, roll, strict=True)), 30
    )
    assert tracks.curve("camera_roll") == pytest.approx(roll, abs=2)  # the onset is detected late
    assert tracks.curve("camera_roll")[30:50] == pytest.approx(roll[30:50], abs=0.5)
    assert tracks.pose[:, 2] - tracks.pose[0, 2] == pytest.approx(roll, abs=1.5)
    assert detect_event_types(tracks) == ["nod"]


@pytest.mark.parametrize("has_texture", [True, False])
def test_head_tilt_is_not_camera_roll(puppet, has_texture):
    background = (
        cv2.resize(skimage.data.coffee(), (480, 360))
        if has_texture
        else compose_scene(size=(480, 360))
    )

    def add_background(rgb):
        image = background.copy()
        image[-len(rgb) :, 100 : 100 + rgb.shape[1]] = rgb
        return image

    roll = 14 * np.sin(np.pi * np.clip(TIME - 0.8, 0, 1.4) / 1.4) ** 2
    tracks = track_images(
        (add_background(puppet.render(np.array([0, 0, angle]))) for angle in roll), 30
    )
    assert np.abs(tracks.curve("camera_roll")).max() < 0.5
    assert detect_event_types(tracks) == ["tilt"]


def test_camera_shake_is_not_a_gesture(puppet):
    head = crop_heads(puppet)[0]
    offsets = 12 * np.sin(np.arange(60) * 1.1) * np.exp(-abs(np.arange(60) - 30) / 8)
    tracks = track_images(
        (compose_scene((head, 100 + offset / 2, 25 + offset)) for offset in offsets), 30
    )
    assert (tracks.stretch == 0).all()
    assert detect_event_types(tracks) == []
