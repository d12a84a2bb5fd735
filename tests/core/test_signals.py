"""A row in the signal registry is all that a new signal needs."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import mien
from mien.core import events as event_registry
from mien.core.intervals import Interval
from mien.core.signals import SIGNALS, Plot, Signal
from mien.demo import portrait
from mien.events.classifier import load_classifier, save_classifier
from mien.face.network.features import FeatureExtractor
from mien.io.track_files import read_tracks_csv
from mien.learning.segments import LabeledTrack
from mien.learning.training import train_classifier
from mien.media.writing import write_video

FROWN_VALUE = 0.25
FROWN = Signal(
    "test_frown",
    Plot("test_panel", "of a full frown", 0, 1, "#123456"),
    exposure="forehead",
    feature_scale=20,
    openface_column="AU99_r",
    openface_scale=5,
)


@pytest.fixture
def registered_signal(monkeypatch):
    monkeypatch.setitem(SIGNALS, FROWN.name, FROWN)


@pytest.fixture
def measured_signal(registered_signal, monkeypatch):
    """Make the network backend report `FROWN_VALUE` for every face."""
    submit_face = FeatureExtractor.submit_face

    def submit_with_frown(*arguments):
        get_face = submit_face(*arguments)
        return lambda: replace(get_face(), signals={FROWN.name: FROWN_VALUE})

    monkeypatch.setattr(FeatureExtractor, "submit_face", submit_with_frown)


@pytest.fixture
def video_path(tmp_path):
    image = portrait()
    write_video(path := tmp_path / "clip.mp4", [(index / 10, image) for index in range(10)], 10)
    return path


def make_labeled_track(seed, has_signal=True):
    """Return a static face whose only varying signal, `FROWN`, is high in 12 labelled events."""
    time, onsets = np.arange(1000) / 10, np.arange(12) * 8 + 2 + seed
    is_frowning = ((time[:, None] >= onsets) & (time[:, None] < onsets + 2)).any(1)
    points = np.tile(np.random.default_rng(0).uniform(0, 100, (68, 2)), (len(time), 1, 1))
    signals = {FROWN.name: 0.8 * is_frowning} if has_signal else {}
    tracks = mien.Tracks.from_arrays(
        time, openness=np.ones(len(time)), points=points, signals=signals
    )
    events = mien.Events(mien.Event(float(onset), 2.0, "frowning", 0, 1.0) for onset in onsets)
    return LabeledTrack(f"person{seed}", tracks, events, [Interval(0, 100)])


def test_new_signal_reaches_storage_and_exports(measured_signal, video_path, tmp_path):
    directory = tmp_path / "results" / "clip"
    mien.analyze(video_path).save(directory, exports="openface,parquet")
    result = mien.load(directory)
    mien.share(directory, tmp_path / "shared")
    curves = [
        result.tracks.curve(FROWN.name),
        read_tracks_csv(directory / "tracks.csv").curve(FROWN.name),
        pd.read_parquet(directory / "tracks.parquet")[FROWN.name],
        pd.read_csv(directory / "curves_face0.csv")[FROWN.name],
        pd.read_csv(directory / "openface.csv")["AU99_r"] / 5,
        mien.analyze(directory / "openface.csv").tracks.curve(FROWN.name),
        pd.read_csv(tmp_path / "shared/recording1/curves.csv")[FROWN.name],
    ]
    np.testing.assert_array_equal(curves, np.full((len(curves), 10), FROWN_VALUE))
    assert f"face0_{FROWN.name}" in (directory / "clip_tsconf.xml").read_text("utf-8")


def test_new_signal_reaches_page_and_plot(measured_signal, video_path, tmp_path):
    result = mien.analyze(video_path)
    result.save(tmp_path / "out")
    page = (tmp_path / "out/report.html").read_text("utf-8")
    page_data = json.loads(page.split('id="facts">')[1].split("</script>")[0])
    panels = [curve["panel"] for curve in page_data["curves"]]
    assert list(dict.fromkeys(panels)) == [
        "head",
        "eyes",
        "gaze",
        "action_units",
        "test_panel",
        "face",
    ]
    assert f'data-curve="{FROWN.name}"' in page
    assert FROWN.plot.units in [axis.get_ylabel() for axis in result.plot().axes]


def test_new_signal_defines_exposure(measured_signal, video_path, tmp_path, monkeypatch):
    event_type = event_registry.EventType(
        "frowning", "The brows are lowered.", "#123456", "forehead"
    )
    monkeypatch.setitem(event_registry.EVENT_TYPES, event_type.name, event_type)

    class FrownDetector(mien.Detector):
        kinds = ("frowning",)

        def find(self, stretch):
            return [mien.Event(0.2, 0.3, "frowning", 0, 1.0)]

    mien.analyze(video_path, detectors=[FrownDetector()]).save(tmp_path / "out")
    (face,) = mien.load(tmp_path / "out").summary["faces"]
    assert (face["seconds_forehead_seen"], face["per_minute"]["frowning"]) == (1, 60)
    rates = mien.rates(tmp_path / "out").set_index("trial_type")
    assert rates.seconds_observed["frowning"] == 1


def test_new_signal_reaches_faces_and_live_records(measured_signal):
    assert mien.find_faces(portrait())[0].signals == {FROWN.name: FROWN_VALUE}
    frames = [(index / 10, portrait()) for index in range(3)]
    *_, last_item = mien.watch(frames, faces=True)
    assert last_item.records()[0][FROWN.name] == FROWN_VALUE


def test_unmeasured_signal_is_nan(registered_signal, video_path):
    result = mien.analyze(video_path)
    assert np.isnan(result.tracks.table[FROWN.name]).all()
    assert result.summary["faces"][0]["seconds_forehead_seen"] == 0


def test_unregistered_signal_is_refused():
    with pytest.raises(mien.MienError, match="unknown signal 'test_frown'"):
        mien.Tracks.from_arrays([0.0], signals={"test_frown": [0.5]})


def test_teach_learns_from_new_signal(registered_signal, tmp_path):
    save_classifier(
        train_classifier([make_labeled_track(0), make_labeled_track(1)]).classifier,
        path := tmp_path / "coder.npz",
    )
    labeled_track = make_labeled_track(2)
    predicted = mien.find_events(labeled_track.tracks, coder=path).of_kind("frowning")
    expected_onsets = [event.onset for event in labeled_track.events]
    assert [event.onset for event in predicted] == pytest.approx(expected_onsets, abs=0.5)
    with pytest.raises(mien.MienError, match="needs the signal 'test_frown'"):
        mien.find_events(make_labeled_track(2, has_signal=False).tracks, coder=path)


def test_saved_coder_keeps_its_features_when_registry_grows(tmp_path, monkeypatch):
    labeled_tracks = [make_labeled_track(seed, has_signal=False) for seed in (0, 1)]
    save_classifier(train_classifier(labeled_tracks).classifier, path := tmp_path / "coder.npz")
    expected = list(load_classifier(path).find(labeled_tracks[0].tracks))
    monkeypatch.setitem(SIGNALS, FROWN.name, FROWN)
    assert expected and list(load_classifier(path).find(make_labeled_track(0).tracks)) == expected


def test_teach_learns_from_action_units_without_landmarks():
    def make_unit_track(seed):
        track = make_labeled_track(seed, has_signal=False)
        time = track.tracks.time
        is_active = np.any([(time >= item.onset) & (time < item.end) for item in track.events], 0)
        return replace(track, tracks=mien.Tracks.from_arrays(time, signals={"au09": is_active}))

    classifier = train_classifier([make_unit_track(0), make_unit_track(1)]).classifier
    track = make_unit_track(2)
    predicted = mien.find_events(track.tracks, detectors=[classifier])
    expected_onsets = [event.onset for event in track.events]
    assert [event.onset for event in predicted] == pytest.approx(expected_onsets, abs=0.5)
