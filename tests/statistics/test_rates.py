from dataclasses import replace

import numpy as np
import pandas as pd
import pympi
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.synthetic_study import FRAME_RATE, make_events, save_result

import mien
from mien.core.intervals import Interval
from mien.storage.editor import Editor

NODS = [0, 10, 19.9999, 20, 30, 59.96]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    root = tmp_path_factory.mktemp("study")
    detections = make_events("nod", NODS) + make_events("blink", [5, 45], 1)
    detections += make_events("speaking", [8], duration=13)
    curves = {"aperture_left": 0.3, "aperture_right": 0.2}
    save_result(root, "a", detections, names="Ann,=Bo", occluded_interval=(20, 40), **curves)
    detections = make_events("nod", [1]) + make_events("lip_press", [2, 3])
    return save_result(root, "007", detections, seconds=30)


def select_rows(table, query):
    return table.query(query).reset_index(drop=True)


def test_rates_divide_by_observed_time(results):
    table = mien.rates(results / "a", every=20)
    blinks = select_rows(table, "person == '=Bo' and trial_type == 'blink'")
    assert blinks["count"].tolist() == [1, pd.NA, 1]
    assert blinks.seconds_observed.tolist() == pytest.approx([20, 0, 20])
    assert blinks.per_minute.tolist() == pytest.approx([3, np.nan, 3], nan_ok=True)
    assert blinks.mean_aperture.tolist() == pytest.approx([0.25, np.nan, 0.25], nan_ok=True)
    assert blinks.perclos.tolist() == pytest.approx([0, np.nan, 0], nan_ok=True)
    assert select_rows(table, "person == '=Bo' and trial_type == 'nod'")["count"].tolist() == [
        0,
        0,
        0,
    ]
    assert select_rows(table, "person == 'Ann' and trial_type == 'nod'")["count"].tolist() == [
        3,
        2,
        1,
    ]


def test_summary_and_rates_omit_off_camera_speech(tmp_path):
    mouth_open = np.where(np.arange(60 * FRAME_RATE) < 30 * FRAME_RATE, 0, np.nan)
    detections = make_events("speaking", [5, 29, 40, 50], duration=3)
    directory = save_result(tmp_path, "a", detections, [(100, 80)], mouth_open=mouth_open) / "a"

    def assert_speech_count(expected):
        (face,) = mien.load(directory).summary_record.faces
        row = mien.rates(directory).set_index("trial_type").loc["speaking"]
        assert face.counts["speaking"] == row["count"] == expected
        assert face.per_minute["speaking"] == row.per_minute == 2 * expected

    def accept_last_event(state):
        *earlier, last = state.events
        return replace(state, events=mien.Events([*earlier, replace(last, review="accepted")]))

    assert_speech_count(2)
    Editor(directory).apply_edit(lambda state: replace(state, checked=(Interval(0, 5),)))
    assert_speech_count(2)
    Editor(directory).apply_edit(accept_last_event)
    assert_speech_count(3)


@given(st.floats(0.5, 70) | st.sampled_from([10, 20, 59.96, 60]), st.booleans())
def test_window_sums_equal_recording_totals(results, every, by_speech):
    def sum_by_person(table):
        table = select_rows(table, "trial_type != 'speaking'")
        return table.groupby(["input", "person", "trial_type"])[["count", "seconds_observed"]].sum()

    parts = sum_by_person(mien.rates(results, every=every, by_speech=by_speech))
    np.testing.assert_allclose(
        parts.astype(float), sum_by_person(mien.rates(results)).astype(float), atol=0.01
    )


def test_by_speech_splits_events_and_time_by_role(results):
    nods = select_rows(
        mien.rates(results / "a", by_speech=True), "person == 'Ann' and trial_type == 'nod'"
    )
    assert nods.role.tolist() == ["speaking", "listening", "silence"]
    assert nods["count"].tolist() == [3, pd.NA, 3]
    assert nods.seconds_observed.tolist() == pytest.approx([13, 0, 47])
    loaded_nods = mien.load(results / "a").events.of_kind("nod")
    assert [nod.speaking for nod in loaded_nods[:2]] == ["no", "yes"]


def test_custom_label_is_counted(results):
    custom = select_rows(mien.rates(results), "trial_type == 'lip_press' and face_id == 0")
    assert custom["count"].isna().tolist() == [False, True]  # nobody searched the second for it
    assert custom[["input", "count", "per_minute"]].values.tolist()[0] == ["007.mp4", 2, 4]


@pytest.mark.parametrize(
    "text",
    [
        "window,start,end\nearly,0,25\nlate,15,30\n",
        "Study 1\r\n\r\nCondition;Start (s);Duration\r\nearly;0,0;25\r\n;;\r\nlate;15,0;15\r\n",
        "file\tname\tbegin\tstop\nall\tearly\t0:00\t0:25\nA.mp4\tlate\t0:15\t0:30\n7\tLate\t15\t30\n",
    ],
)
def test_window_sheet_formats_give_the_same_counts(results, tmp_path, text):
    (tmp_path / "windows.csv").write_text(text)
    nods = select_rows(
        mien.rates(results, tmp_path / "windows.csv"), "face_id == 0 and trial_type == 'nod'"
    )
    assert nods[["window", "count"]].values.tolist() == [
        *(["early", 1], ["late", 0]),
        *(["early", 4], ["late", 2]),
    ]


def test_workbook_and_elan_windows_are_equivalent(results, tmp_path):
    pd.DataFrame({"window": ["w"], "start": [5], "end": [25.0]}).to_excel(
        tmp_path / "w.xlsx", index=False
    )
    document = pympi.Eaf()
    document.add_annotation("default", 5000, 25000, "w")
    document.to_file(str(tmp_path / "w.eaf"))
    from_workbook, from_tier = (
        mien.rates(results, tmp_path / name) for name in ("w.xlsx", "w.eaf")
    )
    pd.testing.assert_frame_equal(from_workbook, from_tier)
    assert select_rows(from_tier, "person == 'Ann' and trial_type == 'nod'")["count"].tolist() == [
        3
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("input,window,start,end\nb,w,0,5\n", "line 2: there is no recording 'b'"),
        ("window,start,end\nlate,5000,9000\n", "window 'late' runs from 5000 to 9000 s"),
        ("input,window,start,end\na,w,0,5\n,v,5,9\n", "line 3: names no recording"),
        ("window,start\nw,5\n", "line 2: the window has no end"),
    ],
)
def test_invalid_window_sheet_raises_with_its_cause(results, tmp_path, text, message):
    (tmp_path / "windows.csv").write_text(text)
    with pytest.raises(mien.MienError, match=message):
        mien.rates(results, tmp_path / "windows.csv")


def test_window_past_recording_end_warns_and_has_no_count(results, tmp_path):
    (tmp_path / "windows.csv").write_text("window,start,end\nlate,40,60\n")
    with pytest.warns(mien.MienWarning, match=r"'late' .* 007.mp4 from 0 to 30.0 s"):
        table = mien.rates(results, tmp_path / "windows.csv")
    assert select_rows(table, "input == '007.mp4'")["count"].isna().all()


def test_offsets_put_recordings_on_one_clock(results, tmp_path):
    (tmp_path / "clocks.csv").write_text("input,offset\na,100\n007,109.5\n")
    (tmp_path / "windows.csv").write_text("window,start,end\nw,110,111\n")
    table = mien.rates(results, tmp_path / "windows.csv", recordings=tmp_path / "clocks.csv")
    assert select_rows(table, "face_id == 0 and trial_type == 'nod'")["count"].tolist() == [1, 1]


def test_command_writes_table_and_plot_and_does_not_overwrite(results, run_cli, tmp_path):
    command = "rates", results, "--every", 30, "-o", "rates.tsv", "--plot", "rates.png"
    assert run_cli(*command, cwd=tmp_path).returncode == 0
    table = pd.read_csv(tmp_path / "rates.tsv", sep="\t")
    assert set(table.person) == {"Ann", "'=Bo", "face0", "face1"}
    assert (tmp_path / "rates.png").read_bytes().startswith(b"\x89PNG")
    rerun = run_cli(*command, cwd=tmp_path)
    assert rerun.returncode == 1 and "already exists" in rerun.stderr
