"""Names by layout, order of appearance and portraits; pictures of faces are not people."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.scenes import compose_scene, crop_heads
from support.synthetic_study import make_static_tracks

import mien
from mien.core.errors import MienError
from mien.identity.liveness import find_still_faces
from mien.identity.naming import assign_names
from mien.media.images import write_image
from mien.media.video import Video

GALLERY = {"A": (100, 80), "B": (300, 95), "C": (108, 280), "D": (290, 270)}


def list_names(tracks):
    return [person.name for person in tracks.people.values()]


@given(st.permutations("ABCD"), st.sampled_from(["position", "rows", "columns"]))
def test_gallery_is_named_by_rows_or_columns(expected, order):
    tracks = make_static_tracks([GALLERY[name] for name in expected], seconds=1)
    tracks, warning = assign_names(tracks, "ACBD" if order == "columns" else "ABCD", 4, order)
    assert (list_names(tracks), bool(warning)) == (expected, order == "position")


def test_speaker_view_is_named_by_appearance():
    tracks = make_static_tracks([(100, 80), (100, 80)], seconds=4)
    assert list_names(assign_names(tracks, "AB", 2, "appearance")[0]) == [None, None]
    tracks = tracks.keeping((tracks.face_id == 0) == (tracks.time > 2))
    assert list_names(assign_names(tracks, "AB", 2, "appearance")[0]) == ["B", "A"]


def test_still_face_is_a_picture_only_beside_a_moving_one():
    tracks = make_static_tracks([(100, 80), (300, 80)], seconds=6)
    assert find_still_faces(tracks) == []
    tracks.openness[101:105:2] = 0  # face 1 blinks
    assert find_still_faces(tracks) == [0]
    assert find_still_faces(tracks[:150]) == []


def test_portraits_name_faces_in_any_position(puppet, tmp_path):
    heads, frames, portraits = crop_heads(puppet), tmp_path / "frames", tmp_path / "portraits"
    frames.mkdir()
    portraits.mkdir()
    for name, head in zip(["Ada", "Bo"], heads, strict=True):
        write_image(portraits / f"{name}.png", compose_scene((head, 170, 30)))
    for index in range(4):
        scene = compose_scene((heads[1], 30 + index, 20), (heads[0], 290, 20))
        write_image(frames / f"{index}.png", scene)
    assert list_names(mien.analyze(frames, fps=10, portraits=portraits).tracks) == ["Bo", "Ada"]
    write_image(portraits / "Cy.png", np.zeros((99, 99), np.uint8))
    with pytest.raises(MienError, match=r"Cy\.png: a portrait must show one face"):
        mien.analyze(frames, fps=10, portraits=portraits)


def test_cut_between_equally_framed_people_splits_them(data, tmp_path):
    index = 0
    for name, frame_range in (("lwbsza", slice(60, 75)), ("bbaf2n", slice(15))):
        with Video(data / f"clips/grid_{name}.mpg") as video:
            for image in [frame.to_rgb() for frame in video][frame_range]:
                write_image(tmp_path / f"{(index := index + 1)}.bmp", image)
    face_ids = mien.analyze(tmp_path, fps=25).tracks.face_id
    assert np.flatnonzero(np.diff(face_ids)).tolist() == [14]
