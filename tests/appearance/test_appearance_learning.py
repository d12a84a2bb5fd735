from dataclasses import replace

import cv2
import numpy as np
import pytest
from appearance_scenes import (
    RATE,
    SCRIPT,
    compute_difference,
    draw_ellipse,
    track_images,
    warp_image,
    write_clip,
)
from hypothesis import given
from hypothesis import strategies as st

import mien
from mien.appearance import (
    Choice,
    Model,
    Painter,
    Settings,
    eigentrack,
    mode_sheet,
    training_frames,
)
from mien.appearance.canvas import BLOCK_SIZE, compress_images, decompress_images
from mien.appearance.tracking import track_single_face
from mien.core.settings import ignore_progress
from mien.demo.scripts import synthesize_motion
from mien.subspace.factorization import select_diverse_rows
from mien.subspace.warps import build_scaling


def test_regions_are_disjoint_and_cover_their_features(face_model):
    canvas = face_model.canvas
    x, y = np.rint(canvas.landmarks.points[[44, 37, 62, 30]]).astype(int).T
    assert canvas.names == ("left_eye", "right_eye", "mouth", "face")
    assert np.array_equal(canvas.masks[:, y, x], np.eye(4)) and canvas.masks.sum(0).max() == 1


def test_sampling_keeps_blink_frames(face_model):
    closed = np.flatnonzero(synthesize_motion(SCRIPT, np.arange(100) / RATE)[1] < 0.3)
    samples = face_model.samples
    assert len(samples.frames) == 60
    assert set(samples.frames[samples.sample_indices[closed]]) <= set(closed)


@pytest.mark.parametrize(("shared", "bends"), [(0, 16), (3, 0)])
def test_coefficient_count_is_honored(face_clip, shared, bends):
    model = mien.learn(face_clip, coefficients=11, end=1.5, shared=shared, bends=bends, size=64)
    assert sum(model.ranks.values()) == 11 and model.ranks.get("shared", 0) == shared
    assert model.samples.frames.max() == 37
    assert mode_sheet(model).std() > 30


def test_rare_teeth_are_learned_and_transient_occluder_is_not(face_frames, puppet, tmp_path):
    neutral, mouth, jaw = face_frames[0], puppet.points[62], puppet.points[2]
    teeth = draw_ellipse(neutral, mouth, (20, 7), (250, 250, 250))
    hand = draw_ellipse(neutral, jaw, (40, 50), (40, 220, 60))
    images = [*face_frames[:25], teeth, teeth, neutral, hand, hand, *[neutral] * 10]
    model = mien.learn(write_clip(tmp_path / "in.mp4", images))
    painter = Painter(model, neutral.shape[:2])
    rendered = [
        painter.paint(reading.parameters)
        for reading in track_images(model, [neutral, neutral, teeth, hand, hand])
    ]
    (x, y), (cheek_x, cheek_y) = np.rint([mouth, jaw + np.array([8, 0])]).astype(int)
    assert rendered[2][y, x].min() > 200
    assert compute_difference(rendered[4], neutral)[cheek_y, cheek_x].max() < 30


def test_frames_with_low_confidence_are_not_learned(face_clip, monkeypatch):
    def track_with_resting_hand(*arguments):
        tracks = track_single_face(*arguments)
        return replace(tracks, confidence=np.where(tracks.frame >= 35, 0.6, 1))

    monkeypatch.setattr(training_frames, "track_single_face", track_with_resting_hand)
    training = training_frames.select_face_frames(
        face_clip, Settings(end=2.4), Choice(), ignore_progress
    )
    assert training.frames.tolist() == list(range(28))  # less a margin of 0.3 s
    assert training.sample_indices[59] == 27


def test_background_is_separated_from_moving_person(face_frames, puppet, tmp_path):
    """A person translates over stripes. The rendered stripes stay fixed and contain no hair."""
    backdrop = draw_ellipse(np.ones((224, 256), np.uint8), puppet.points[27], (112, 150), 0)
    backdrop = draw_ellipse(backdrop, np.array([puppet.points[8, 0], 240]), (200, 190), 0)
    background = np.full_like(face_frames[0], (60, 200, 90))
    background[:, np.arange(256) % 24 < 12] = 40, 140, 60

    def render_translated(dx):
        warp = build_scaling(1, (dx, 0))
        is_background = warp_image(backdrop, warp) > 0
        return np.where(
            is_background[..., None], background, warp_image(face_frames[0], warp)
        ), is_background

    images = [render_translated(dx)[0] for dx in np.rint(25 * np.sin(np.arange(30) / 4))]
    model = mien.learn(write_clip(tmp_path / "in.mp4", images))
    image, is_background = render_translated(-35)
    rendered = Painter(model, (224, 256)).paint(track_images(model, [image] * 3)[-1].parameters)
    interior = cv2.erode(np.uint8(is_background), None, iterations=4)[:150] > 0
    assert compute_difference(rendered, background)[:150][interior].max() < 70
    assert compute_difference(rendered, background)[:150][interior].mean() < 5


def test_estimated_background_contains_no_hair(data):
    scene = mien.learn(data / "eval/blinks/talking_face.webm", end=20, frames=60, size=64).scene
    red, _, blue = scene[:, 40:].astype(int).transpose(2, 0, 1)
    assert (blue - red).min() > 100


def test_too_few_frames_are_rejected(face_frames, tmp_path):
    with pytest.raises(mien.MienError, match="too few frames to learn from: 6"):
        mien.learn(write_clip(tmp_path / "short.mp4", face_frames[:6]))


def test_static_face_yields_valid_model(face_frames, tmp_path):
    video = write_clip(tmp_path / "still.mp4", face_frames[:1] * 16)
    assert max(reading.fit.errors[0] for reading in eigentrack(video, mien.learn(video))) < 0.03


@given(st.data())
def test_corrupted_array_is_rejected_or_harmless(face_model, data):
    assert Model(face_model.arrays).fingerprint == face_model.fingerprint
    names = sorted(name for name, array in face_model.arrays.items() if array.ndim)
    name = data.draw(st.sampled_from(names))
    array = face_model.arrays[name]
    corruptions = [array[:-1], array[..., :1], array.ravel(), np.full(array.shape, np.nan)]
    corrupted = data.draw(st.sampled_from(corruptions))
    try:
        model = Model(face_model.arrays | {name: corrupted})
    except ValueError, LookupError, TypeError:
        assert not np.array_equal(corrupted, array)
        return
    assert np.isfinite(model.draw(np.zeros(model.size))).all()
    assert np.isfinite(model.solver.bases[0]).all()


@given(st.integers(0, 99), st.integers(1, 40), st.integers(1, 40))
def test_image_compression_error_is_below_step(seed, height, width):
    images = np.random.default_rng(seed).normal(0, 50, (2, height, width, 3)).astype(np.float32)
    padding = (0, 0), (0, -height % BLOCK_SIZE), (0, -width % BLOCK_SIZE), (0, 0)
    padded, quantized = np.pad(images, padding, "edge"), compress_images(images, 2)
    blocks = decompress_images(quantized, 2, padded.shape[1:3])
    # The bound holds per DCT block. In a partial block, the error may concentrate in the image.
    assert np.abs(blocks - padded).mean() < 1
    cropped = decompress_images(quantized, 2, (height, width))
    assert np.array_equal(cropped, blocks[:, :height, :width])


@given(st.integers(0, 99), st.integers(20, 200))
def test_sampling_selects_outlier_row(seed, count):
    features = np.random.default_rng(seed).normal(size=(count, 3)).round()
    features[rare := seed % count] = 50
    selected, nearest = select_diverse_rows(features, 15)
    assert rare in selected and len(set(selected)) == 15
    assert np.array_equal(nearest[selected], np.arange(15))


def test_cropped_head_is_extrapolated_plausibly(data):
    """The frame crops the top of the head throughout, and the chin in the last frames."""
    model = mien.learn(data / "clips/acting.mp4", frames=60)
    face, body = model.canvas.landmarks, model.body
    chin = round(face.points[8, 1])
    assert model.draw(model.samples.coefficients[-2])[chin - 10 :].max() < 215
    top = np.flatnonzero(body.opacity.any(1))[0] - body.origin[1]
    assert chin - top < 1.8 * face.width
