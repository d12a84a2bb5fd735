"""Each export is read back with a third-party reader."""

import json
from dataclasses import replace
from xml.etree import ElementTree

import av
import numpy as np
import openpyxl
import pandas as pd
import pympi
import pytest
from hypothesis import given
from praatio import textgrid
from support import factories

import mien
from mien.core.events import EVENT_COLUMNS, EVENT_TYPES, Event, Events
from mien.io.exports import write_boris, write_textgrid
from mien.io.tiers import build_tiers, get_milliseconds, make_tier_annotation
from mien.media.video import Video


@pytest.fixture(scope="module")
def result_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("exports")
    result = factories.make_analysis(root / "my clip & é.mp4")
    result.save(root / "out", exports="textgrid,boris,openface,parquet")
    return root / "out"


def test_elan_has_a_tier_per_face_and_event_type(result_directory):
    document = pympi.Eaf(str(result_directory / "my clip & é.eaf"))
    assert list(document.get_tier_names()) == [
        f"face{face}_{kind}" for face in (0, 1) for kind in EVENT_TYPES
    ]
    assert document.get_annotation_data_for_tier("face0_nod") == [(1000, 2200, "nod")]
    assert document.get_annotation_data_for_tier("face1_blink") == [(2500, 2700, "blink")]
    (video,) = document.get_linked_files()
    assert video["RELATIVE_MEDIA_URL"] == "../my clip & é.mp4"
    assert (video["MEDIA_URL"], video["MIME_TYPE"]) == ("file:///my clip & é.mp4", "video/mp4")
    assert document.get_parameters_for_tier("face1_nod")["PARTICIPANT"] == "face1"


def test_no_file_contains_an_absolute_path(result_directory):
    name = result_directory.parent.name.encode()
    assert [path.name for path in result_directory.iterdir() if name in path.read_bytes()] == []


def test_elan_links_the_curves(result_directory):
    links = pympi.Eaf(str(result_directory / "my clip & é.eaf")).get_secondary_linked_files()
    assert all((result_directory / link["RELATIVE_LINK_URL"]).exists() for link in links)
    sources = ElementTree.parse(result_directory / "my clip & é_tsconf.xml").findall("tracksource")
    assert [source.get("source-url") for source in sources] == [
        link["LINK_URL"] for link in links[:2]
    ]
    curves = np.loadtxt(result_directory / "curves_face1.csv", delimiter=",")
    column = int(sources[1].find("track[@name='face1_yaw']//pos").get("col"))
    assert curves[30, [0, column]] == pytest.approx([1, 20 * np.cos(1)], abs=1e-3)
    assert curves[np.isnan(curves[:, 1]), 0] == pytest.approx([3.967], abs=1e-3)


def test_bids_describes_every_column(result_directory):
    sidecar = json.loads((result_directory / "events.json").read_text())
    table = pd.read_csv(result_directory / "events.tsv", sep="\t")
    assert list(sidecar) == list(table) == [*EVENT_COLUMNS, "event_id", "revision"]
    assert sidecar["onset"]["Units"] == "s"
    assert set(sidecar["trial_type"]["Levels"]) == set(EVENT_TYPES)


@given(factories.event_lists)
def test_praat_reads_every_event(tmp_path_factory, events):
    path = tmp_path_factory.getbasetemp() / "any.TextGrid"
    write_textgrid(build_tiers(events, [0]), 4.0, path)
    grid = textgrid.openTextgrid(str(path), includeEmptyIntervals=False)
    actual = [
        (round(1000 * a), round(1000 * b), text)
        for tier in grid.tiers
        for a, b, text in tier.entries
    ]
    assert sorted(actual) == sorted(
        (*get_milliseconds(interval), interval.label)
        for interval in map(make_tier_annotation, events)
    )


def test_boris_has_a_start_and_a_stop_for_each_event(result_directory, tmp_path):
    sheet = pd.read_excel(result_directory / "boris.xlsx")
    assert list(sheet) == ["time", "subject", "code", "modifier", "comment"]
    shakes = sheet[sheet.code == "shake"]
    assert shakes[["time", "subject"]].values.tolist() == [[3.0, "face 1"], [3.75, "face 1"]]
    labels = ["=1+1", "{=1+1}", "кивок"]
    events = Events(Event(onset, 0.5, label, 0, 1.0) for onset, label in enumerate(labels))
    write_boris(events, tmp_path / "b.xlsx")
    cells = list(openpyxl.load_workbook(tmp_path / "b.xlsx").active["C"])[1::2]
    assert [(cell.value, cell.data_type) for cell in cells] == [(label, "s") for label in labels]


def test_openface_export_follows_openface_conventions(result_directory):
    table = pd.read_csv(result_directory / "openface.csv")
    assert list(table)[:5] == ["frame", "face_id", "timestamp", "confidence", "success"]
    assert list(table)[5:8] == ["pose_Tx", "pose_Ty", "pose_Tz"]
    row = table[(table.frame == 31) & (table.face_id == 1)].iloc[0]
    assert [row.timestamp, row.pose_Rx, row.x_0] == pytest.approx(
        [1, np.radians(10 * np.sin(1)), 181], abs=1e-4
    )
    assert table[table.success == 0].frame.tolist() == list(range(121, 136))
    assert table[table.AU45_c == 1].groupby("face_id").timestamp.min().tolist() == [0.5, 2.5]
    assert table.loc[table.success == 0, "pose_Tx":].isna().all(axis=None)
    assert table.loc[table.success == 1, "pose_Tx":"AU45_c"].notna().all(axis=None)
    assert table[["gaze_angle_x", "gaze_1_z", "AU12_r", "AU12_c"]].isna().all(axis=None)
    assert row.person == "face1"


def test_openface_export_round_trips_gaze_and_action_units(tmp_path):
    tracks = factories.make_tracks()
    ramp = np.where(tracks.face_id < 0, np.nan, tracks.time / 5)
    curves = {"gaze_pitch": 30 * ramp, "gaze_yaw": 200 * ramp - 100, "au12": ramp}
    openness = np.where((tracks.time < 2)[:, None], tracks.openness, np.nan)
    tracks = replace(tracks, openness=openness, curves=curves)
    result = factories.make_analysis(tmp_path / "v.mp4", Events())
    tracks = replace(tracks, people=result.tracks.people)
    replace(result, tracks=tracks).save(tmp_path / "out", exports="openface")
    table = pd.read_csv(tmp_path / "out/openface.csv")
    assert (table.AU45_c[table.timestamp < 1.9] == 0).all()
    assert table.AU45_c[table.timestamp > 2].isna().all()
    assert table.timestamp[table.AU12_c == 1].min() == pytest.approx(1.5, abs=0.04)
    assert table.gaze_angle_x[30] > 0 < table.gaze_angle_y[200]  # to the right, and down
    imported = mien.analyze(tmp_path / "out/openface.csv").tracks
    for name, expected in curves.items():
        np.testing.assert_allclose(imported.curve(name), expected, atol=0.05)


def test_parquet_equals_text_tables(result_directory):
    for name, text in (("events", "events.tsv"), ("tracks", "tracks.csv")):
        actual = pd.read_parquet(result_directory / f"{name}.parquet")
        expected = pd.read_csv(result_directory / text, sep="\t" if name == "events" else ",")
        assert list(actual) == [name for name in expected if name not in ("event_id", "revision")]
        numeric = actual.select_dtypes("number").columns
        np.testing.assert_allclose(actual[numeric].astype(float), expected[numeric], atol=1e-3)


def test_result_without_faces_can_be_exported(tmp_path):
    result = factories.make_analysis(tmp_path / "v.mp4", Events())
    empty = replace(
        result,
        tracks=result.tracks.keeping(result.tracks.time < 0),
        summary=result.summary | {"faces": []},
    )
    empty.save(tmp_path / "out", exports="textgrid,boris,openface,parquet")
    loaded = mien.load(tmp_path / "out")
    assert (len(loaded.tracks), loaded.tracks.face_ids, loaded.events) == (150, [], ())
    assert loaded.plot().axes[0].get_title("left") == "no face"


def test_playable_copy_preserves_timestamps_and_audio(tmp_path):
    with av.open(tmp_path / "old.mkv", "w") as container:
        video = container.add_stream("mpeg4", 10, width=64, height=48)
        audio = container.add_stream("mp2", 44100, layout="mono")
        for index in range(5, 20):  # the audio starts 0.5 s before the video
            frame = av.VideoFrame.from_ndarray(np.full((48, 64, 3), 10 * index, np.uint8))
            frame.pts = index
            container.mux(video.encode(frame))
        audio_frame = av.AudioFrame.from_ndarray(
            (9000 * np.sin(np.arange(88200) / 9)).astype("i2")[None], layout="mono"
        )
        audio_frame.sample_rate, audio_frame.pts = 44100, 0
        container.mux([*audio.encode(audio_frame), *audio.encode(), *video.encode()])
    factories.make_analysis(tmp_path / "old.mkv").save(tmp_path / "out", exports=["playable"])
    with Video(tmp_path / "old.mkv") as before, Video(tmp_path / "out/playable.mp4") as after:
        assert [frame.time for frame in after] == pytest.approx(
            [0, *(frame.time for frame in before)], abs=0.03
        )
    with av.open(tmp_path / "out/playable.mp4") as copy:
        assert [stream.codec_context.name for stream in copy.streams] == ["h264", "aac"]
        sample_count = sum(audio_frame.samples for audio_frame in copy.decode(audio=0))
        assert sample_count / 48000 == pytest.approx(2, abs=0.15)
