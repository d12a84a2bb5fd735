"""A coding gives the same events in every format, and ambiguous input raises an error."""

import csv
import json
from datetime import time

import openpyxl
import pympi
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import factories

import mien
from mien.io.codings import read_coding

NODS = [(1.1, 1.0, "nod"), (4.0, 0.5, "nod")]
ELAN_TIMES = "Begin Time - ss.msec\tBegin Time - msec\tEnd Time - ss.msec\tEnd Time - msec"
CODINGS = {
    "BIDS": "onset\tduration\ttrial_type\n1.1\t1.0\tnod\n4\t0.5\tNod.\n3\t1\trejected_nod\n",
    "German": "Session 3\r\n\r\nStart (s);Stop (s);Behavior\r\n1,1;2,1;nod\r\n;;\r\n4;4,5;nod\r\n",
    "milliseconds": "\ufefflabel,begin_ms,end_ms\n NOD ,1100,2100\nnod,4000,4500\n",
    "clock": "Begin Time,End Time,Annotation\n00:00:01.100,00:00:02.100,nod\n0:04,0:04.5,nod\n",
    "stray quotes": 'start\tend\tlabel\tnote\n1.1\t2.1\tnod\t"yes, she\n4\t4.5\tnod\tdid"\n',
    "open quote": 'start,end,label,note\n1.1,2.1,nod,"yes\n4,4.5,nod\n',
    "two-line note": 'start,end,note,label\n1.1,2.1,"yes,\n2, maybe 3",nod\n4,4.5,,nod\n',
    "ELAN, every time": (
        '"#file:///C:/study/v.eaf -- Monday, May 4, 2026"\n\n'
        "Head\t\t00:00:01.100\t1.1\t1100\t00:00:01:02\t00:00:02.100\t2.1\t2100\t00:00:02:02\tnod\n"
        "Head\t\t00:00:04.000\t4.0\t4000\t00:00:04:00\t00:00:04.500\t4.5\t4500\t00:00:04:12\tnod\n"
    ),
    "ELAN, milliseconds": "Head\tAnn\t1100\t2100\t1000\tnod\nHead\tAnn\t4000\t4500\t500\tnod\n",
    "ELAN, by tier": "nod\t\t1.1\t2.1\t1.0\t2\nnod\t\t4.0\t4.5\t0.5\t\n",
    "ELAN, column per tier": (
        f"{ELAN_TIMES}\tFace\tHead\n1.1\t1100\t2.1\t2100\t\tnod\n4.0\t4000\t4.5\t4500\t\tnod\n"
    ),
    "BORIS 8": (
        "Observation id,Subject,Behavior,Behavior type,Time\n"
        "o,A,nod,START,1.1\no,A,nod,STOP,2.1\no,A,nod,START,4\no,A,nod,STOP,4.5\n"
    ),
    "BORIS 7": (
        "Observation id,o\n\nMedia file(s)\nPlayer #1,v.mp4\n\nTime offset (s),0\n\n"
        "Time,Media file path,Subject,Behavior,Comment,Status\n"
        "4.5,v.mp4,,nod,,STOP\n1.1,v.mp4,,nod,,START\n2.1,v.mp4,,nod,,STOP\n4,v.mp4,,nod,,START\n"
    ),
}
MULTI_VIDEO_CODING = (
    "Observation id,Media file,Subject,Behavior,Start (s),Stop (s)\n"
    "o1,C:\\films\\v.mp4,Parent,nod,1,2.2\no1,C:\\films\\v.mp4,Child,shake,3,3.7\n"
    "o2,w.mp4,Parent,nod,4,5\n"
)


@pytest.fixture(scope="module")
def result_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("codings")
    factories.make_analysis(root / "v.mp4").save(root / "out")
    return root / "out"


def to_rows(events):
    return [(round(e.onset, 4), round(e.duration, 4), e.trial_type) for e in events]


def write_coding(directory, text):
    (path := directory / "coded.txt").write_bytes(text.encode())
    return path


@pytest.mark.parametrize("name", CODINGS)
def test_coding_formats_give_the_same_events(name, tmp_path):
    assert to_rows(read_coding(write_coding(tmp_path, CODINGS[name]))) == NODS


@given(st.lists(st.text('ab ,;\t\n"'), min_size=2, max_size=2), st.sampled_from(",;\t"))
def test_quoted_comments_do_not_affect_events(tmp_path_factory, comments, delimiter):
    path = tmp_path_factory.getbasetemp() / "comments.csv"
    with path.open("w", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter)
        writer.writerow(["onset", "duration", "label", "note"])
        writer.writerows((*row, comment) for row, comment in zip(NODS, comments, strict=True))
    assert to_rows(read_coding(path)) == NODS


def test_workbook_needs_exactly_one_coding_sheet(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes on the coding"])
    sheet = workbook.create_sheet("Codes")
    for row in ["Start", "End", "Code"], [1.1, time(0, 0, 2, 100_000), "nod"], [4, "4,5", "nod"]:
        sheet.append(row)
    workbook.save(path := tmp_path / "coded.xlsx")
    assert to_rows(read_coding(path)) == NODS
    workbook.copy_worksheet(sheet)
    workbook.save(path)
    with pytest.raises(mien.MienError, match="'Codes' and 'Codes Copy' both hold"):
        read_coding(path)


def test_boris_adjacent_states_and_points(tmp_path):
    text = "time,code,status\n1,nod,START\n2,nod,START\n2,nod,STOP\n2.5,blink,POINT\n3,nod,STOP\n"
    expected = [(1, 1, "nod"), (2, 1, "nod"), (2.5, 0, "blink")]
    assert to_rows(read_coding(write_coding(tmp_path, text))) == expected


def test_multiple_videos_and_subjects_need_a_selection(result_directory, tmp_path):
    path = write_coding(tmp_path, MULTI_VIDEO_CODING)
    with pytest.raises(mien.MienError, match=r"several videos.*--video"):
        read_coding(path)
    with pytest.raises(mien.MienError, match=r"subjects \('Parent', 'Child'\).*--subject"):
        mien.compare(result_directory, path)
    assert to_rows(read_coding(path, video="o2")) == [(4, 1, "nod")]
    assert mien.compare(result_directory, path, subject="child").table.f1.to_dict() == {"shake": 1}
    named = read_coding(path, video="v", face_ids_by_name={"Parent": 1, "Child": 0})
    assert [(event.trial_type, event.face_id) for event in named] == [("nod", 1), ("shake", 0)]


def test_named_subject_is_scored_against_its_face_only(result_directory, tmp_path):
    path = write_coding(tmp_path, "subject,code,start,stop\nface 1,blink,2.5,2.7\n")
    assert mien.compare(result_directory, path).table.f1.tolist() == [1]


def write_elan(path, annotations, participants=None):
    document = pympi.Eaf()
    for tier, start, end, text in annotations:
        if tier not in document.tiers:
            document.add_tier(tier, part=(participants or {}).get(tier))
        document.add_annotation(tier, start, end, text)
    document.to_file(str(path))
    return path


def test_elan_label_comes_from_text_or_tier(result_directory, tmp_path, run_cli):
    annotations = ("Head", 1000, 2000, "Nicken"), ("Lids", 480, 700, "x"), ("Lids", 3000, 3200, "")
    path = write_elan(tmp_path / "coded.eaf", annotations)
    options = "--label", "nicken=nod", "--label", "Lids=blink", "--face", 0, "--json"
    output = json.loads(run_cli("compare", result_directory, path, *options).stdout)
    scores = {score["kind"]: (score["precision"], score["recall"]) for score in output["scores"]}
    assert scores == {"blink": (1, 0.5), "nod": (1, 1), "all": (1, 0.6667)}
    assert mien.compare(result_directory, path, {"nicken": "nod"}, tiers=["Head"]).ignored == {}


def test_label_in_multiple_tiers_needs_a_selection(result_directory, tmp_path):
    annotations = ("Ann", 1000, 2000, "nod"), ("Ben", 1100, 2000, "nod")
    path = write_elan(tmp_path / "coders.eaf", annotations)
    with pytest.raises(mien.MienError, match=r"'nod' is in several tiers.*--tier"):
        mien.compare(result_directory, path)
    (score,) = mien.compare(path, path, found_tiers=["Ben"], tiers=["Ann"]).scores
    assert (score.f1, score.onset_bias) == pytest.approx((1, 0.1))
    path = write_elan(tmp_path / "people.eaf", annotations, {"Ann": "A", "Ben": "B"})
    with pytest.raises(mien.MienError, match="several subjects"):
        read_coding(path)
    assert to_rows(read_coding(path, subject="B")) == [(1.1, 0.9, "nod")]


def test_copied_tier_is_ignored(tmp_path):
    annotations = ("face0_nod", 1000, 2000, "nod"), ("face0_nod-cp", 1100, 2000, "nod")
    assert to_rows(read_coding(write_elan(tmp_path / "v.eaf", annotations))) == [(1, 1, "nod")]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("onset,label\n0.6,blink\n", "say which one was coded with --face"),
        ("onset,end,label\n1000,2000,nod\n", "milliseconds"),
        ("onset,end,label\n2,1,nod\n", "line 2: ends before it starts"),
        ("onset,end,label\n1,2,nod\nsoon,3,nod\n", "line 3: onset is 'soon'"),
        ("onset,end,label\n1,2,Nicken\n", "'Nicken'; map them with --label"),
        ("onset_ms;label\n820;nod\n1,100;nod\n", "line 3: onset_ms may have a thousands"),
        ("when,what\n1,nod\n", "found no header"),
        ("from,to,what\n1.5,2.5,nod\n", "found no header"),
        ("Head\t\t\t2.1\tnod\nHead\t\t3.1\t4.1\tnod\n", "found no header"),
        ("Head\t\t10\t15\tnod\n", "the unit of its times is unclear"),
        ("time,code,status\n1,nod,START\n2,nod,START\n3,nod,STOP\n", "line 2: this START has no"),
        ("time,code,status\n1,nod,START\n", "line 2: this START has no STOP"),
        ("time,code,status\n1,nod,STOP\n", "line 2: this STOP has no START"),
    ],
)
def test_ambiguous_coding_raises(result_directory, tmp_path, text, message):
    with pytest.raises(mien.MienError, match=message):
        mien.compare(result_directory, write_coding(tmp_path, text))


@pytest.mark.parametrize(
    "name",
    ["elan_no_header.txt", "elan_column_per_tier.txt", "boris_start_stop.csv", "stray_quote.tsv"],
)
def test_real_exports(name, data):
    onsets = [event.onset for event in read_coding(data / "faults" / name).of_kind("nod")]
    assert onsets == pytest.approx([3.333, 6.9, 11.6], abs=0.01)
