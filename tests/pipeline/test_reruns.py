"""Reruns after moved files, reused paths or changed settings, and concurrent runs."""

import shutil
from dataclasses import dataclass
from unittest.mock import Mock

import cv2
import numpy as np
import pandas as pd
import pytest
from support import factories

import mien
from mien.core.settings import Settings
from mien.core.version import ALGORITHM_VERSIONS
from mien.demo.scripts import ScriptedEvent, render_script
from mien.io.elan import read_document
from mien.media.writing import write_video
from mien.pipeline import analysis, jobs
from mien.pipeline.batch import run_batch
from mien.pipeline.inputs import find_inputs
from mien.storage import directory
from mien.storage.study_index import list_distinct_results


@pytest.fixture(scope="module")
def clip(tmp_path_factory, puppet):
    path = tmp_path_factory.mktemp("clip") / "v.mp4"
    script = [
        ScriptedEvent("blink", 0.2, 0.3),
        ScriptedEvent("nod", 0.6, 1.2, degrees=10, cycles=2),
    ]
    write_video(path, render_script(puppet, script, np.arange(45) / 20), 20)
    return path


@pytest.fixture
def tracking_spy(monkeypatch):
    """A mock that counts how many times an input is tracked."""
    spy = Mock(wraps=analysis.compute_tracks)
    monkeypatch.setattr(analysis, analysis.compute_tracks.__name__, spy)
    return spy


@pytest.fixture
def source(tmp_path):
    return factories.write_openface(tmp_path / "card/v.csv")


def read_rows(output_directory, *columns):
    table = pd.read_csv(output_directory / "corpus.tsv", sep="\t", keep_default_na=False, dtype=str)
    return table[list(columns)].values.tolist()


def relabel_nods(directory):
    path = directory / "events.tsv"
    path.write_text(path.read_text().replace("\tnod\t", "\ttilt\t"))


@pytest.mark.parametrize("first_options", [{"min_score": 1}, {"names": "Ana", "min_score": 0.2}])
def test_redetected_events_equal_a_fresh_run(clip, tmp_path, tracking_spy, first_options):
    second_options = {"names": "Bo"} if "names" in first_options else {}
    mien.analyze_all(clip, tmp_path / "rerun", exports="textgrid", **first_options)
    mien.analyze_all(clip, tmp_path / "rerun", **second_options)
    assert tracking_spy.call_count == 1
    mien.analyze_all(clip, tmp_path / "fresh", exports="textgrid", **second_options)
    shutil.rmtree(tmp_path / "rerun/v/history")
    assert factories.read_directory(tmp_path / "rerun") == factories.read_directory(
        tmp_path / "fresh"
    )


def test_tracking_settings_invalidate_the_tracks(clip, tmp_path, tracking_spy):
    for options in ({}, {"names": "Ana"}, {"names": "Ana", "rules": "paper"}):
        mien.analyze_all(clip, tmp_path, **options)
    assert tracking_spy.call_count == 3


def test_new_algorithm_version_reruns_only_its_stage(source, tmp_path, tracking_spy, monkeypatch):
    def run_analysis():
        (outcome,) = mien.analyze_all(source, tmp_path / "out").outcomes
        return outcome.skipped, tracking_spy.call_count

    assert [run_analysis(), run_analysis()] == [(False, 1), (True, 1)]
    monkeypatch.setitem(ALGORITHM_VERSIONS, "events", 0)
    assert run_analysis() == (False, 1)
    monkeypatch.setitem(ALGORITHM_VERSIONS, "tracking", 0)
    assert run_analysis() == (False, 2)


@pytest.mark.parametrize(
    ("filename", "expected_stages"),
    [
        ("eye.onnx", {"tracking", "events"}),
        ("new.npz", {"tracking", "events"}),
        ("movement.npz", {"events"}),
        ("gesture_scorer.npz", {"events"}),
    ],
)
def test_changed_weights_change_stage_keys(filename, expected_stages, tmp_path, monkeypatch):
    original_keys = directory.get_stage_keys()
    weights_directory = shutil.copytree(directory.WEIGHTS_DIRECTORY, tmp_path / "models")
    with (weights_directory / filename).open("ab") as file:
        file.write(b"\0")
    monkeypatch.setattr(directory, "WEIGHTS_DIRECTORY", weights_directory)
    keys = directory.get_stage_keys()
    assert {stage for stage in keys if keys[stage] != original_keys[stage]} == expected_stages


def test_custom_detector_is_never_skipped(source, tmp_path, tracking_spy):
    @dataclass(frozen=True)
    class LipPressDetector(mien.Detector):
        kinds = ("lip_press",)

        def find(self, stretch):
            return [mien.Event(onset, 0.1, "lip_press", 0, 1.0) for onset in onsets]

    for onsets in ([1], [1, 2]):
        mien.analyze_all(source, tmp_path / "out", detectors=[LipPressDetector()])
        assert read_rows(tmp_path / "out", "lip_press_count") == [[str(len(onsets))]]
    assert tracking_spy.call_count == 1


def test_new_recording_at_a_reused_path_archives_the_result(source, tmp_path, tracking_spy):
    output_directory = tmp_path / "out"
    mien.analyze_all(source, output_directory)
    relabel_nods(output_directory / "v")
    archived_source = shutil.copy(source, tmp_path / "p01.csv")
    factories.write_openface(source, "shake")
    with pytest.warns(mien.MienWarning, match="now in .*v_earlier"):
        mien.analyze_all(source, output_directory, overwrite=True)
    assert read_rows(output_directory, "folder", "status", "tilt_count", "shake_count") == [
        ["v", "done", "0", "1"],
        ["v_earlier", "replaced", "1", "0"],
    ]
    mien.analyze_all([source, archived_source], output_directory)
    assert read_rows(output_directory, "input", "folder", "status", "tilt_count")[1] == [
        "../p01.csv",
        "p01",
        "done",
        "1",
    ]
    assert tracking_spy.call_count == 2


def test_appended_file_is_the_same_recording(source, tmp_path):
    full_text = source.read_text()
    for text in (full_text[: full_text.index("3.000")], full_text):
        source.write_text(text)
        mien.analyze_all(source, tmp_path / "out")
    assert read_rows(tmp_path / "out", "folder", "frames") == [["v", "120"]]


def test_renamed_video_keeps_its_result(clip, tmp_path, tracking_spy):
    source, output_directory = shutil.copy(clip, tmp_path / "v.mp4"), tmp_path / "out"
    mien.analyze_all(source, output_directory, exports="textgrid")
    relabel_nods(output_directory / "v")
    mien.analyze_all(source.rename(tmp_path / "José.mp4"), output_directory)
    assert read_rows(output_directory, "input", "folder", "tilt_count") == [
        ["../José.mp4", "José", "1"]
    ]
    assert tracking_spy.call_count == 1 and not list(output_directory.glob("*/v[._]*"))
    assert "tilt" in (output_directory / "José/José.TextGrid").read_text()


def test_export_relinks_a_moved_video(clip, tmp_path, run_cli):
    source, output_directory = shutil.copy(clip, tmp_path / "v.mp4"), tmp_path / "out"
    mien.analyze_all(source, output_directory)
    (tmp_path / "disk/2024").mkdir(parents=True)
    source.rename(tmp_path / "disk/2024/v.mp4")
    (tmp_path / "disk/v.mp4").write_text("another video")
    with pytest.raises(mien.MienError, match="not the file that was analysed"):
        mien.export(output_directory / "v", source=tmp_path / "disk/v.mp4")
    assert run_cli("export", output_directory, "--source", tmp_path / "disk").returncode == 0
    media = read_document(output_directory / "v/v.eaf").root.find("HEADER/MEDIA_DESCRIPTOR")
    assert media.get("RELATIVE_MEDIA_URL") == "../../disk/2024/v.mp4"
    assert read_rows(output_directory, "input") == [["../disk/2024/v.mp4"]]


def test_corpus_table_marks_duplicates_and_changed_settings(source, tmp_path):
    output_directory = tmp_path / "out"
    mien.analyze_all(source, output_directory)
    shutil.copytree(output_directory / "v", output_directory / "v - Copy")
    shake_source = factories.write_openface(tmp_path / "w.csv", "shake")
    mien.analyze_all(shake_source, output_directory, min_score=0.6)
    assert read_rows(output_directory, "folder", "status", "nod_count", "settings") == [
        ["v", "done", "1", "default"],
        ["v - Copy", "duplicate", "n/a", "default"],
        ["w", "done", "0", "min_score=0.6"],
    ]
    assert list_distinct_results(output_directory) == [
        output_directory / "v",
        output_directory / "w",
    ]


def test_overlay_is_regenerated_after_corrections(clip, tmp_path):
    overlay = tmp_path / "v/overlay.mp4"
    mien.analyze_all(clip, tmp_path, exports="overlay")
    original_bytes = overlay.read_bytes()
    relabel_nods(tmp_path / "v")
    for is_skipped in (False, True):
        assert mien.analyze_all(clip, tmp_path, exports="overlay").outcomes[0].skipped == is_skipped
    assert overlay.read_bytes() != original_bytes


def test_recordings_inside_result_directories_are_found(tmp_path):
    factories.write_openface(tmp_path / "s01.csv")
    mien.analyze_all(tmp_path, tmp_path, exports="openface")
    names = ["history/d.mp4", "s01/a.h264", "s01/b.GIF", "s01/day2/c.mp4"]
    for path in map(tmp_path.joinpath, names):
        path.parent.mkdir(exist_ok=True)
        path.touch()
    assert find_inputs([tmp_path], tmp_path)[0] == [tmp_path / name for name in ["s01.csv", *names]]


def test_directory_of_numbered_images_is_one_input(tmp_path, puppet):
    (image_directory := tmp_path / "in/s1.cam1").mkdir(parents=True)
    for index, (_, image) in enumerate(render_script(puppet, [], np.arange(12) / 10)):
        cv2.imwrite(str(image_directory / f"{index}.png"), image)
    assert "--fps" in mien.analyze_all(image_directory, tmp_path / "out").error_messages[0]
    with pytest.warns(mien.MienWarning, match="skipped without --fps"):
        mien.analyze_all(tmp_path / "in", tmp_path / "out")
    for is_skipped in (False, True):
        corpus = mien.analyze_all(tmp_path / "in", tmp_path / "out", fps=10, exports="playable")
        assert corpus.outcomes[0].skipped == is_skipped
    assert read_rows(tmp_path / "out", "folder", "frames", "end") == [["s1.cam1", "12", "1.1"]]


def test_directory_taken_by_a_concurrent_run_is_reassigned(source, tmp_path, monkeypatch):
    concurrent_source = factories.write_openface(tmp_path / "b/v.csv", "shake")

    def save_after_concurrent_run(job, result):
        monkeypatch.undo()
        mien.analyze_all(concurrent_source, tmp_path / "out")
        return jobs._save_analysis(job, result)

    monkeypatch.setattr(jobs, "_save_analysis", save_after_concurrent_run)
    assert not run_batch([source], tmp_path / "out", Settings(), overwrite=True).error_messages
    assert read_rows(tmp_path / "out", "folder", "nod_count") == [["v", "0"], ["card_v", "1"]]


def test_failure_note_contains_no_absolute_path(source, tmp_path):
    source.with_name("bad.mp4").write_text("not a video")
    mien.analyze_all(source.parent, tmp_path / "out", jobs=1)
    assert tmp_path.name not in (tmp_path / "out/corpus.tsv").read_text()


def test_other_frame_rate_is_refused_while_there_are_annotations(clip, tmp_path):
    mien.analyze_all(clip, tmp_path, jobs=1)
    relabel_nods(tmp_path / "v")
    (failure,) = mien.analyze_all(clip, tmp_path, jobs=1, fps=10).failures
    assert "were timed without --fps" in failure.error
    assert mien.load(tmp_path / "v").events.of_kind("tilt")
    mien.restore(tmp_path / "v", 0)
    assert not mien.analyze_all(clip, tmp_path, jobs=1, fps=10).failures


def test_failed_recording_is_named_once_by_rates(source, tmp_path, run_cli):
    source.with_name("broken.mp4").write_bytes(b"x" * 999)
    mien.analyze_all(source.parent, tmp_path / "results", jobs=1)
    process = run_cli("rates", tmp_path / "results")
    assert process.stderr.count("broken.mp4: is not in the study") == 1
