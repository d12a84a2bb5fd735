"""Each person gets exactly one face id."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.scenes import FRAME_RATE, compose_scene, crop_heads, detect_event_types, track_images

from mien.face import detection
from mien.geometry.transforms import Window
from mien.identity.clustering import IdentityFeatures, IdentityResolver
from mien.identity.features import compute_color_histograms
from mien.tracking import online

RED, BLUE = (200, 30, 30), (30, 60, 180)


@pytest.fixture(scope="module")
def heads(puppet):
    return crop_heads(puppet)


def get_face_id(tracks, frame, x):
    is_near = abs(tracks.place[:, 0] - x - 75) < 35
    (face_id,) = tracks.face_id[(tracks.frame == frame) & is_near]
    return face_id


def add_tracklet(
    resolver, start, end, descriptor, x=100, shirt_color=None, quality=1.0, face_score=1.0
):
    """Add a tracklet with six identical samples, and return its id."""
    window, histograms = Window(complex(x, 100), 100), np.zeros((2, 1))
    if shirt_color:
        image = np.full((300, 200, 3), shirt_color, np.uint8)
        image[:150] = 170, 130, 110
        histograms = compute_color_histograms(image, Window(100 + 100j, 100), [])
    descriptor = quality * np.array(descriptor) / np.linalg.norm(descriptor)
    position = np.array([x, 100, 100])
    features = IdentityFeatures(descriptor, histograms, position, quality, face_score)
    tracklet_id = resolver.open_tracklet(start, window, features)
    for _ in range(5):
        resolver.add_sample(tracklet_id, start, features)
    resolver.extend_tracklet(tracklet_id, end, window, is_confident=True)
    return tracklet_id


def test_crossing_faces_keep_their_ids(heads):
    x_positions = np.linspace(0, 330, 60)
    tracks = track_images(
        compose_scene((heads[0], x, 20), (heads[1], 330 - x, 30)) for x in x_positions
    )
    assert tracks.face_ids == [0, 1]
    assert get_face_id(tracks, 0, 0) == get_face_id(tracks, 59, 330)
    assert get_face_id(tracks, 0, 330) == get_face_id(tracks, 59, 0)
    assert detect_event_types(tracks) == []


def test_shot_boundary_gives_new_id_and_reappearance_keeps_id(heads):
    first, second = heads
    shots = [
        compose_scene((first, 50, 20)),
        compose_scene((second, 50, 20)),
        compose_scene(),
        compose_scene((first, 300, 40)),
    ]
    tracks = track_images(shot for shot in shots for _ in range(FRAME_RATE))
    assert tracks.face_id[[0, 14, 16, 29, 31, 44, 50, 59]].tolist() == [0, 0, 1, 1, -1, -1, 0, 0]
    assert np.isnan(tracks.points[40]).all()
    assert detect_event_types(tracks) == []


def generate_grid_scenes(heads):
    tiles = [(heads[tile % 2], 30 + 210 * (tile % 3), 5 + 160 * (tile // 3)) for tile in range(9)]
    for step in range(8):
        yield compose_scene(*((head, x + step, y) for head, x, y in tiles), size=(640, 480))


def test_concurrent_faces_keep_distinct_ids_despite_person_count(heads):
    warnings = []
    tracks = track_images(generate_grid_scenes(heads), person_count=2, warnings=warnings)
    assert (np.bincount(tracks.face_id).tolist(), warnings) == ([8] * 9, [])


def test_faces_beyond_max_faces_give_a_warning(heads, monkeypatch):
    for module in (detection, online):
        monkeypatch.setattr(module, "MAX_FACES", 6)
    warnings = []
    assert len(track_images(generate_grid_scenes(heads), warnings=warnings).face_ids) == 6
    assert len(warnings) == 1
    assert warnings[0].startswith("more than 6 faces were in view at 0.0 s")


@pytest.mark.parametrize(("shirt_color", "face_id"), [(RED, 0), (BLUE, 1)])
def test_clothes_identify_a_low_quality_face(shirt_color, face_id):
    resolver = IdentityResolver()
    add_tracklet(resolver, 0, 20, (1, 0, 0), 100, RED)
    add_tracklet(resolver, 0, 20, (0, 1, 0), 500, BLUE)
    query_id = add_tracklet(resolver, 40, 42, (0.1, 0.1, 1), 300, shirt_color, quality=0.1)
    assert resolver.cluster_tracklets(range(3))[query_id] == face_id


def test_same_position_and_clothes_do_not_merge_distinct_faces():
    resolver = IdentityResolver()
    add_tracklet(resolver, 0, 20, (1, 0.1), shirt_color=RED)
    add_tracklet(resolver, 22, 40, (0.1, 1), shirt_color=RED)
    assert resolver.cluster_tracklets(range(2)) == {0: 0, 1: 1}
    assert resolver.cluster_tracklets(range(2), person_count=1) == {0: 0, 1: 1}


def test_person_count_merges_an_uncertain_match():
    resolver = IdentityResolver()
    add_tracklet(resolver, 0, 20, (1, 0), 100, RED)
    add_tracklet(resolver, 40, 60, (0.55, 0.83), 500, BLUE)
    assert resolver.cluster_tracklets(range(2)) == {0: 0, 1: 1}
    assert resolver.cluster_tracklets(range(2), person_count=1) == {0: 0, 1: 0}


def test_ambiguous_tracklet_is_not_merged():
    resolver = IdentityResolver()
    for start, x in (0, 100), (0, 900), (50, 500):
        add_tracklet(resolver, start, start + 20, (1, 0), x)
    assert resolver.cluster_tracklets(range(3)) == {0: 0, 1: 1, 2: 2}


def test_tracklet_joins_the_better_match_even_if_that_is_shorter():
    resolver = IdentityResolver()
    add_tracklet(resolver, 0, 30, (1, 0, 0), 100)
    add_tracklet(resolver, 0, 18, (0, 1, 0), 900)
    add_tracklet(resolver, 60, 80, (0.68, 0.73, 0), 500)
    assert resolver.cluster_tracklets(range(3)) == {0: 0, 1: 1, 2: 1}


def test_later_tracklet_links_two_dissimilar_tracklets():
    resolver = IdentityResolver()
    for start, x, face in (0, 100, (1, 0, 0.7)), (30, 500, (0, 1, 0.7)), (60, 900, (1, 1, 1.4)):
        add_tracklet(resolver, start, start + 10, face, x)
    assert [resolver.assign_face_id(tracklet_id) for tracklet_id in range(2)] == [0, 1]  # online
    assert set(resolver.cluster_tracklets(range(3)).values()) == {0}


def test_false_positive_gets_no_id_beside_a_real_face():
    resolver = IdentityResolver()
    add_tracklet(resolver, 0, 20, (1, 0), 100, face_score=0.2)
    add_tracklet(resolver, 0, 20, (0, 1), 500)
    assert resolver.cluster_tracklets(range(2)) == {1: 0}
    assert resolver.cluster_tracklets([0]) == {0: 0}


TRACKLETS = st.lists(
    st.tuples(st.floats(0, 60), st.floats(0.2, 20), st.integers(0, 2)), max_size=12
)


@given(TRACKLETS, st.none() | st.integers(1, 3))
def test_concurrent_tracklets_never_share_an_id(tracklets, person_count):
    resolver = IdentityResolver()
    for start, seconds, person in sorted(tracklets):
        add_tracklet(resolver, start, start + seconds, np.eye(3)[person])
    offline_ids = resolver.cluster_tracklets(range(len(tracklets)), person_count)
    online_ids = {tracklet_id: resolver.assign_face_id(tracklet_id) for tracklet_id in offline_ids}
    for ids in offline_ids, online_ids:
        assert set(ids.values()) == set(range(len(set(ids.values()))))
        end_times = {}
        for tracklet_id, (start, seconds, _) in enumerate(sorted(tracklets)):
            assert start > end_times.get(ids[tracklet_id], -1)
            end_times[ids[tracklet_id]] = start + seconds
