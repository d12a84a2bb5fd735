"""Exports of BORIS, ELAN, Datavyu and spreadsheets are read in the analysed video's time."""

from datetime import time

import openpyxl
import pympi
import pytest
from support import factories

import mien
from mien.core.intervals import Interval
from mien.io.codings import read_coding
from mien.io.elan import read_document, read_elan_tiers, write_elan

BORIS_HEADER = "Observation id,Source,Time offset (s),Media duration (s),Behavior"
PLAYLIST = "o,player #1:a.mp4;b.mp4;c.mp4|player #2:side.mp4,5,8.000;12.000;3.000|23.000"


def read_rows(tmp_path, text, encoding="utf-8", **options):
    (path := tmp_path / "coding.csv").write_bytes(text.encode(encoding))
    return to_rows(read_coding(path, **options))


def to_rows(events):
    return [(round(event.onset, 3), round(event.end, 3), event.trial_type) for event in events]


@pytest.mark.parametrize(
    "text",
    [
        f"{BORIS_HEADER},Start (s),Stop (s)\no,player #1:v.mp4,5.0,16.0,nod,6,7.5\n",
        "Time offset (s),-0.5\n\nTime,Behavior,Status\n0.5,nod,START\n2,nod,STOP\n",
        "head.ordinal,head.onset,head.offset,head.code01,\n0,1000,2500,nod,\n",
        "nod.ordinal,nod.onset,nod.offset,nod.code01\n0,00:00:01:000,00:00:02:500,<code01>\n",
        "Anfangszeit - ss.msec\tEndzeit - ss.msec\tKopf\tDatei\n1.0\t2.5\tnod\tv.eaf\n",
        "Dauer - msec\tAnfangszeit - msec\tKopf\n1500\t1000\tnod\n",
        "Temps de départ - msec\tTemps de fin - msec\tDurée - msec\tT\n1000\t2500\t1500\tnod\n",
    ],
)
def test_dialects_give_the_same_event(tmp_path, text):
    assert read_rows(tmp_path, text) == [(1, 2.5, "nod")]


def test_datavyu_columns_are_tiers(tmp_path):
    header = "t.ordinal,t.onset,t.offset,t.name,h.ordinal,h.onset,h.offset,h.type,h.size,\n"
    text = header + "0,0,9000,play,0,1000,2000,nod,big,\n0,0,9000,play,1,3000,0,shake,,\n"
    assert read_rows(tmp_path, text, tier_names=["t"]) == [(0, 9, "play")]
    assert read_rows(tmp_path, text, tier_names=["h.type"]) == [(1, 2, "nod"), (3, 3, "shake")]


@pytest.mark.parametrize(
    "text",
    [
        f"{BORIS_HEADER},Start (s),Stop (s)\n{PLAYLIST},nod,12,14\n",
        f"{BORIS_HEADER},Behavior type,Time,Media file name\n"
        f"{PLAYLIST},nod,START,12,a.mp4\n{PLAYLIST},nod,STOP,14,b.mp4\n",
    ],
)
def test_boris_times_restart_in_each_file(tmp_path, text):
    rows = [read_rows(tmp_path, text, video=f"{name}.mp4") for name in "abc"]
    assert rows == [[(7, 8, "nod")], [(0, 1, "nod")], []]


def test_boris_files_without_durations_raise(tmp_path):
    text = "Observation id,Media file,Behavior,Start (s)\no,a.mp4,nod,1\no,b.mp4,nod,9\n"
    with pytest.raises(mien.MienError, match="line 3: its observation spans several files"):
        read_rows(tmp_path, text, video="b.mp4")


def test_missing_boris_offset_raises(tmp_path):
    with pytest.raises(mien.MienError, match="line 3: has no Time offset"):
        read_rows(tmp_path, "Time offset (s),Behavior,Start (s)\n5,nod,6\n,nod,9\n")


def test_periods_in_a_video_name_are_not_a_suffix(tmp_path):
    text = "video,onset,label\nx.joke1.rep3,1,nod\nx.joke1.rep2,2,nod\nx.joke1,3,nod\n"
    assert read_rows(tmp_path, text, video="x.joke1.rep3.mp4") == [(1, 1, "nod")]
    assert read_rows(tmp_path, text, video="x.joke1.mp4") == [(3, 3, "nod")]


@pytest.mark.parametrize(
    ("name", "encoding"),
    [("Łucja", "cp1250"), ("Jiří", "cp1250"), ("José", "mac_roman"), ("Hélène", "mac_roman")],
)
def test_ambiguous_letters_raise_only_in_used_cells(tmp_path, name, encoding):
    with pytest.raises(mien.MienError, match="encoding is not UTF-8"):
        read_rows(tmp_path, f"onset,label,subject\n1,nod,{name}\n", encoding)
    assert read_rows(tmp_path, f"onset,label,note\n1,nod,{name}\n", encoding) == [(1, 1, "nod")]
    assert read_rows(tmp_path, f"onset,label\n1,{name}\n") == [(1, 1, name)]
    assert read_rows(tmp_path, "onset,label\n1,Lächeln\n", "cp1252") == [(1, 1, "Lächeln")]


def test_workbook_times_are_read_as_displayed(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["start", "end", "label"])
    workbook.active.append([time(0, 8), time(0, 1, 30), "nod"])
    workbook.active["A2"].number_format = "h:mm"
    workbook.save(path := tmp_path / "coding.xlsx")
    assert to_rows(read_coding(path)) == [(8, 90, "nod")]


def write_document(path, slots, tiers, media=""):
    """Write `tiers`, which maps (name, parent) to (id, slot, slot) or (id, reference XML)."""
    text = f"<ANNOTATION_DOCUMENT><HEADER>{media}</HEADER><TIME_ORDER>"
    for name, value in slots.items():
        attribute = "" if value is None else f'TIME_VALUE="{value}"'
        text += f'<TIME_SLOT TIME_SLOT_ID="{name}" {attribute}/>'
    text += "</TIME_ORDER>"
    for (name, parent), annotations in tiers.items():
        text += f'<TIER TIER_ID="{name}" ' + (f'PARENT_REF="{parent}">' if parent else ">")
        for label, *references in annotations:
            tag, link = "REF_ANNOTATION", references[0]
            if len(references) == 2:
                tag = "ALIGNABLE_ANNOTATION"
                link = 'TIME_SLOT_REF1="{}" TIME_SLOT_REF2="{}"'.format(*references)
            value = f"<ANNOTATION_VALUE>{label}</ANNOTATION_VALUE>"
            text += (
                f'<ANNOTATION><{tag} ANNOTATION_ID="{label}" {link}>{value}</{tag}></ANNOTATION>'
            )
        text += "</TIER>"
    path.write_text(text + "</ANNOTATION_DOCUMENT>")
    return path


def get_spans(path, tier):
    return {item.label: item[:2] for item in read_elan_tiers(path)[tier]}


def test_elan_offset_is_that_of_the_analysed_video(tmp_path):
    document = pympi.Eaf()
    document.add_linked_file("file:///overview.mp4", mimetype="video/mp4")
    document.add_linked_file("file:///my%20v.mp4", mimetype="video/mp4", time_origin=600)
    document.add_annotation("default", 1000, 2000, "nod")
    document.to_file(str(path := tmp_path / "my v.eaf"))
    assert to_rows(read_coding(path, video="overview.mp4")) == [(1, 2, "nod")]
    assert to_rows(read_coding(path, video="my v.mp4")) == [(1.6, 2.6, "nod")]
    assert get_spans(path, "default") == {"nod": (1.6, 2.6)}
    with pytest.raises(mien.MienError, match="different offsets"):
        read_coding(path, video="other.mp4")


def test_subdivisions_divide_their_parent(tmp_path):
    tiers = {
        ("gloss", "symbolic"): [("g", 'ANNOTATION_REF="b"')],
        ("symbolic", "top"): [
            ("b", 'ANNOTATION_REF="all" PREVIOUS_ANNOTATION="a"'),
            ("a", 'ANNOTATION_REF="all"'),
        ],
        ("top", None): [("all", "s", "e")],
        ("timed", "top"): [("c", "s", "u"), ("d", "u", "e")],
        ("notes", None): [("door", "n1", "n2")],
    }
    slots = {"s": 0, "n1": 500, "n2": 700, "u": None, "e": 12000}
    path = write_document(tmp_path / "v.eaf", slots, tiers)
    assert get_spans(path, "symbolic") == {"a": (0, 6), "b": (6, 12)}
    assert get_spans(path, "timed") == {"c": (0, 6), "d": (6, 12)}
    assert get_spans(path, "gloss") == {"g": (6, 12)}


@pytest.mark.parametrize(
    ("nods", "phases", "peaks"),
    [
        ([(1, 3)], {"down": (1, 1.5), "up": (1.5, 3)}, {"peak": (1.2, 1.4)}),
        ([(1.5, 2.5)], {"down": (1.5, 2), "up": (2, 2.5)}, {"peak": (1.7, 1.9)}),
        ([(3, 4)], {"down": (3, 3.5), "up": (3.5, 4)}, {"peak": (3.2, 3.4)}),
        ([], {}, {}),
    ],
)
def test_dependent_annotations_stay_inside_their_event(tmp_path, nods, phases, peaks):
    tiers = {
        ("face0_nod", None): [("nod", "s", "e")],
        ("phases", "face0_nod"): [("down", "s", "m"), ("up", "m", "e")],
        ("peaks", "face0_nod"): [("peak", "p1", "p2")],
    }
    slots = {"s": 1000, "p1": 1200, "p2": 1400, "m": 1500, "e": 2000}
    path = write_document(tmp_path / "v.eaf", slots, tiers)
    new_tiers = {"face0_nod": [Interval(*bounds, label="nod") for bounds in nods]}
    write_elan(new_tiers, factories.make_tracks(), None, path, tmp_path, None, read_document(path))
    assert (get_spans(path, "phases"), get_spans(path, "peaks")) == (phases, peaks)


@pytest.mark.parametrize("name", ["Badr", "Edgerton"])
def test_mne_keeps_names_that_resemble_its_reserved_prefixes(name):
    mne = pytest.importorskip("mne")
    raw = mne.io.RawArray([[0.0] * 500], mne.create_info(1, 100.0, "eeg"), verbose=False)
    raw.set_annotations(mien.Events([mien.Event(2, 1, "nod", 0, 1, person=name)]).to_annotations())
    epochs = mne.Epochs(raw, *mne.events_from_annotations(raw, verbose=False), verbose=False)
    assert len(epochs[f"{name}/nod"].get_data()) == 1
