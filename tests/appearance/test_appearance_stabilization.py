import cv2
import numpy as np
import pytest
from appearance_scenes import (
    make_random_warp,
    make_texture,
    read_frames,
    render_object_frames,
    warp_image,
    write_clip,
)

import mien
from mien.appearance import stabilize, steadying_transforms
from mien.media.writing import write_video
from mien.subspace.warps import compute_scale, warp_points


@pytest.mark.parametrize("with_model", [False, True])
def test_blinking_face_is_stabilized(face_model, face_frames, puppet, tmp_path, with_model):
    rng, output = np.random.default_rng(0), tmp_path / "out.mp4"
    images = [
        warp_image(image, make_random_warp(rng, (128, 112), 5, 4, 0.04))
        for image in face_frames[:24]
    ]
    shaky = write_clip(tmp_path / "in.mp4", images)
    assert stabilize(shaky, output, face_model if with_model else None) == (24, 24)
    lumas = [frame.luma for frame in read_frames(output)]
    points = np.float32(puppet.points[[30, 31, 35, 48, 54]])
    ends = [cv2.calcOpticalFlowPyrLK(lumas[0], image, points, None)[0] for image in lumas]
    assert np.linalg.norm(ends - np.mean(ends, 0), axis=2).mean() < 0.2
    openness = mien.analyze(output).tracks.openness
    assert openness[14].max() < 0.4 < openness[2].min()


def test_gestures_do_not_change_scale(face_clip):
    zooms = list(map(compute_scale, steadying_transforms(face_clip)[0]))
    assert max(zooms) / min(zooms) < 1.01


def test_camera_zoom_is_compensated(face_frames, tmp_path):
    expected = 1 + 0.08 * np.sin(np.arange(50) / 5)
    warps = (cv2.getRotationMatrix2D((128, 112), 0, scale) for scale in expected)
    video = write_clip(tmp_path / "in.mp4", [warp_image(face_frames[0], warp) for warp in warps])
    residuals = list(map(compute_scale, steadying_transforms(video)[0])) / expected
    assert residuals.std() < 0.01


@pytest.mark.parametrize("rate", [25, 6])
def test_face_size_is_constant_through_leaning_and_expressions(puppet, tmp_path, rate):
    """The person leans back by 30% while smiling, against a static background."""
    times = np.arange(0, 2.4, 1 / rate)
    smiles = np.interp(times, (0.4, 1.1, 1.6, 2.3), (0, 1, 1, 0))
    openness = np.interp(times, (0.6, 0.8, 1, 1.2), (1, 0, 0, 1))
    brow_raises = np.interp(times, (1.3, 1.6, 2), (0, 1, 0))
    expected, background = 1 - 0.3 * smiles, make_texture(0)[:224, :256]
    frames = []
    for time, scale, *expression in zip(
        times, expected, openness, smiles, brow_raises, strict=True
    ):
        image = puppet.render(np.zeros(3), expression[:1] * 2, *expression[1:])[:224, :256]
        warp = cv2.getRotationMatrix2D((128, 112), 0, scale)
        frame = background.copy()
        cv2.warpAffine(image, warp, (256, 224), frame, borderMode=cv2.BORDER_TRANSPARENT)
        frames.append((time, frame))
    write_video(tmp_path / "in.mp4", frames, rate, crf=13)
    scales = list(map(compute_scale, steadying_transforms(tmp_path / "in.mp4")[0]))
    sizes = expected / scales
    assert np.abs(sizes / np.median(sizes) - 1).max() < 0.02


def test_motion_is_interpolated_across_frames_without_face(face_frames, tmp_path):
    images = [*face_frames[:8], *[0 * face_frames[0]] * 3, *face_frames[:8]]
    transforms, visible = steadying_transforms(write_clip(tmp_path / "in.mp4", images))
    assert np.flatnonzero(~visible).tolist() == [8, 9, 10]
    assert np.abs(warp_points([[128, 112]], transforms) - (128, 112)).max() < 1


def test_object_is_stabilized_with_its_model(object_model, tmp_path):
    images, warps, _ = render_object_frames(8, seed=4)
    transforms, _ = steadying_transforms(write_clip(tmp_path / "in.mp4", images), object_model)
    residuals = warp_points([[125, 85], [195, 155]], np.linalg.solve(transforms, warps))
    assert np.linalg.norm(residuals - residuals.mean(0), axis=2).mean() < 0.2
