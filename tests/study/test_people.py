"""Names, left-to-right face ids, and quality flags."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.synthetic_study import make_static_tracks

import mien
from mien.core.settings import Settings
from mien.core.summary import InputMetadata
from mien.pipeline.analysis import build_analysis


def analyze_tracks(tracks, **settings):
    return build_analysis(
        Path("v.mp4"), Settings(**settings), tracks, InputMetadata(input_digest=None, warnings=[])
    )


@given(st.permutations([100, 200, 300]))
def test_ids_and_names_are_ordered_by_x(xs):
    faces = analyze_tracks(
        make_static_tracks([(x, 80) for x in xs], seconds=1), names="A, B,C"
    ).faces
    assert faces[["face_id", "person", "usual_x"]].values.tolist() == [
        [0, "A", 100],
        [1, "B", 200],
        [2, "C", 300],
    ]


def test_late_face_gets_the_next_id():
    tracks = make_static_tracks([(300, 80), (100, 80), (200, 80)], seconds=8)
    tracks = tracks.keeping((tracks.face_id != 1) | (tracks.time > 5))
    assert analyze_tracks(tracks).faces.usual_x.tolist() == [200, 300, 100]


@pytest.mark.parametrize(
    ("positions", "warning"),
    [
        ([(100, 80)], "found 1 face(s), where 2 were expected"),
        ([(100, 80), (200, 80), (300, 80)], "found 3 face(s), where 2 were expected"),
        ([(100, 80), (105, 100)], "about as far to the left"),
    ],
)
def test_ambiguous_names_are_not_assigned(positions, warning):
    result = analyze_tracks(make_static_tracks(positions, seconds=1), names=["A", "B"])
    assert not {"A", "B"} & set(result.faces.person)
    assert warning in result.summary["warnings"][0]


def test_names_round_trip_through_tables(tmp_path):
    names = ['Zoë "Z"', "=1+1"]
    analyze_tracks(make_static_tracks([(100, 80), (300, 80)], seconds=1), names=names).save(
        tmp_path, exports="parquet"
    )
    assert pd.read_csv(tmp_path / "tracks.csv").person[:2].tolist() == [names[0], "'=1+1"]
    assert pd.read_parquet(tmp_path / "tracks.parquet").person[:2].tolist() == names
    assert mien.load(tmp_path).tracks.table.person[:2].tolist() == names


@pytest.mark.parametrize("names", ["A,A", "A,,B", "A,B\x07"])
def test_invalid_names_raise(names):
    with pytest.raises(mien.MienError, match="name"):
        Settings(names=names)


def get_flags(tracks):
    return "; ".join(analyze_tracks(tracks).summary["faces"][0]["flags"])


def test_short_or_occluded_tracks_are_flagged():
    assert get_flags(make_static_tracks([(100, 80)])) == ""
    assert (
        get_flags(make_static_tracks([(100, 80)], seconds=1))
        == "seen for only 1 s: rates are rough"
    )
    assert "eyes seen 33% of the time" in get_flags(
        make_static_tracks([(100, 80)], occluded_interval=(0, 40))
    )


def test_quality_recovers_synthetic_values():
    time, rng = np.arange(600) / 8, np.random.default_rng(0)
    pose = rng.normal((0, 70, 0), 1.2, (600, 3))
    tracks = mien.Tracks.from_arrays(time, pose, rng.normal(1, 0.15, 600))
    quality = analyze_tracks(tracks).summary["faces"][0]["quality"]
    assert (quality["frame_rate"], quality["side_on_degrees"]) == (8, 70)
    assert quality["openness_noise"] == pytest.approx(0.15, rel=0.25)
    for text in ("8 frames a second", "70 degrees side-on", "noisy pose", "noisy eyes"):
        assert text in get_flags(tracks)
