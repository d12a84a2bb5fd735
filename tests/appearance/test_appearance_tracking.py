import numpy as np
import pandas as pd
import pytest
from appearance_scenes import (
    RATE,
    SCRIPT,
    compute_difference,
    draw_ellipse,
    make_texture,
    render_object_frames,
    track_images,
    warp_image,
    write_clip,
)

import mien
from mien.appearance import Choice, Model, Painter, eigentrack, stabilize, write_table
from mien.appearance.canvas import compress_images
from mien.appearance.model import MEAN_STEP
from mien.demo.scripts import synthesize_motion
from mien.subspace import warp_points
from mien.subspace.warps import build_scaling


def locate_eye_corners(model, reading):
    points, parameters = model.canvas.landmarks.points[[36, 39, 42, 45]], reading.parameters
    bent = points + np.tensordot(parameters.bend, model.canvas.bends.sample_flows(points), 1)
    return warp_points(bent, parameters.transform)


def test_wink_absent_from_training_is_rendered(face_model, puppet):
    open_eyed, winking = (puppet.render(np.zeros(3), openness) for openness in [(1, 1), (0, 1)])
    reading = track_images(face_model, [open_eyed] * 3 + [winking] * 3)[-1]
    rendered = Painter(face_model, open_eyed.shape[:2]).paint(reading.parameters)
    left, right = mien.find_faces(rendered)[0].openness
    assert left < 0.4 * right
    lid = compute_difference(open_eyed, winking).max(2) > 20
    assert (
        compute_difference(rendered, winking)[lid].mean()
        < 0.4 * compute_difference(rendered, open_eyed)[lid].mean()
    )


def test_fit_ignores_occlusion_and_recovers_lost_face(face_model, face_frames, puppet):
    neutral = face_frames[0]
    occluded = draw_ellipse(neutral, puppet.points[54], (34, 50), (230, 220, 200))
    shifted = warp_image(neutral, build_scaling(1, (-30, 8)))
    readings = track_images(
        face_model, [neutral] * 3 + [occluded] * 4 + [0 * neutral] * 4 + [shifted] * 6
    )
    clear, occluded_reading, recovered = readings[2], readings[6], readings[-1]
    assert (
        clear.fit.hidden < 0.02 and occluded_reading.fit.hidden > 0.1 and readings[10].fit is None
    )
    corners = locate_eye_corners(face_model, clear)
    assert np.abs(locate_eye_corners(face_model, occluded_reading) - corners).max() < 0.5
    assert np.abs(locate_eye_corners(face_model, recovered) - corners - (-30, 8)).max() < 0.4
    reconstructed, reference = (
        face_model.draw(reading.parameters.coefficients) for reading in (occluded_reading, clear)
    )
    assert np.abs(reconstructed - reference).mean() < 2


def test_gains_absorb_illumination_change(face_model, face_frames):
    images = (np.uint8(face_frames[0] * gain) for gain in (1, 0.6))
    bright, dim = (track_images(face_model, [image] * 4)[-1] for image in images)
    assert 1 + dim.parameters.coefficients[:3] == pytest.approx([0.6] * 3, abs=0.05)
    assert (
        np.abs(locate_eye_corners(face_model, dim) - locate_eye_corners(face_model, bright)).max()
        < 0.3
    )


def test_object_is_tracked_through_jumps_and_loss(object_model):
    images, warps, levels = render_object_frames(14, seed=2)
    images[6:8] = make_texture(5), make_texture(6)
    translation = build_scaling(1, (-95, 55))
    images[8], warps[8], levels[8] = warp_image(images[0], translation), translation, levels[0]
    readings = track_images(object_model, images)
    assert [index for index, reading in enumerate(readings) if not reading.fit] == [6, 7]
    visible, points = np.r_[0:6, 8:14], [[125, 85], [195, 85], [160, 155]]
    fits = [readings[index].parameters for index in visible]
    transforms = np.array([fit.transform for fit in fits]) @ np.linalg.inv(
        object_model.base_transform
    )
    errors = warp_points(points, transforms) - warp_points(points, warps[visible])
    assert np.linalg.norm(errors, axis=2).max() < 0.3
    spot = [fit.coefficients[object_model.parts["region_2"]][0] for fit in fits]
    assert abs(np.corrcoef(spot, levels[visible])[0, 1]) > 0.99


def test_table_has_one_row_per_frame(face_model, face_frames, tmp_path):
    video = write_clip(tmp_path / "in.mp4", [*face_frames[:25], *[0 * face_frames[0]] * 3])
    assert write_table(video, face_model, tmp_path / "out.csv") == (28, 25)
    table, times = pd.read_csv(tmp_path / "out.csv"), np.arange(28) / RATE
    assert table.time.tolist() == pytest.approx(times)
    assert table.iloc[25:, 2:].isna().all(axis=None)
    assert table.error.max() < 0.06
    assert (
        abs(np.corrcoef(table.left_eye_0[:25], synthesize_motion(SCRIPT, times[:25])[1])[0, 1])
        > 0.9
    )


def generate_operations(video, model):
    yield lambda: mien.learn(video)
    yield lambda: list(eigentrack(video, model))
    yield lambda: stabilize(video, video.with_name("out.mp4"))


def test_multiple_faces_require_choice(face_model, face_frames, tmp_path):
    images = [
        np.hstack([warp_image(image, build_scaling(0.8, 20)), image]) for image in face_frames[:16]
    ]
    video, left_half = write_clip(tmp_path / "two.mp4", images), (0, 0, 256, 224)
    for operation in generate_operations(video, face_model):
        with pytest.raises(mien.MienError, match="several faces"):
            operation()
    for choice, is_right in ((Choice(largest=True), True), (Choice(region=left_half), False)):
        faces = [reading.face for reading in eigentrack(video, face_model, choice)]
        assert {face.points.mean(0)[0] > 256 for face in faces} == {is_right}
    assert mien.learn(video, region=left_half).base_transform[0, 2] < 128


def test_video_without_face_is_rejected(face_model, tmp_path):
    empty = write_clip(tmp_path / "empty.mp4", [np.full((64, 64, 3), 90, np.uint8)] * 20)
    for operation in generate_operations(empty, face_model):
        with pytest.raises(mien.MienError, match="no face"):
            operation()


def test_face_unlike_model_is_rejected(face_model, face_frames, tmp_path):
    flipped_model = Model(
        face_model.arrays | {"mean": compress_images(face_model.mean[None, ::-1], MEAN_STEP)}
    )
    with pytest.raises(mien.MienError, match="does not look like"):
        list(eigentrack(write_clip(tmp_path / "in.mp4", face_frames[:5]), flipped_model))
