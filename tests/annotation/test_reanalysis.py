"""Annotations hold under other analyses, outdated views, copies and merges of two replicas."""

import json
import shutil
import tempfile
from dataclasses import replace
from math import nan
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from support.synthetic_study import make_events, make_static_tracks

import mien
from mien.annotation import operations
from mien.annotation.anchors import FaceLocator
from mien.annotation.state import Coding
from mien.core.events import Event, Events
from mien.core.intervals import Interval
from mien.core.settings import Settings
from mien.core.summary import InputMetadata
from mien.pipeline.analysis import build_analysis
from mien.storage.editor import Editor
from mien.study.agreement import compare_coders
from mien.study.recordings import find_recordings

LEFT, RIGHT, POSTER = (100, 80), (300, 80), (500, 80)
SECONDS = 8


def save_analysis(
    directory, positions=(LEFT, RIGHT), delay=0.0, extra_events=(), digest="a", **options
):
    """Save nods at 1 and 5 s for the left face, and at 3 s for the others, `delay` s later."""
    onsets = {LEFT: [1 + delay, 5 + delay], RIGHT: [3 + delay], POSTER: [3 + delay]}
    events = [
        event
        for face_id, position in enumerate(positions)
        for event in make_events("nod", onsets[position], face_id)
    ]
    tracks, metadata = (
        make_static_tracks(positions, SECONDS),
        InputMetadata(input_digest=digest, input_bytes=1000, warnings=[]),
    )
    source, events = directory.parent.parent / "pair.mp4", Events([*events, *extra_events])
    build_analysis(source, Settings(**options), tracks, metadata, events).save(directory)
    return directory


@pytest.fixture
def directory(tmp_path):
    return save_analysis(tmp_path / "results/pair")


def add_event(editor, onset, label, face_id=0):
    event = Event(onset, 0.04, label, face_id, nan, review="added")
    editor.apply_edit(lambda state: replace(state, events=state.events + Events([event])))


def review_event(editor, index, review):
    events = list(editor.review.events)
    events[index] = replace(events[index], review=review)
    editor.apply_edit(lambda state: replace(state, events=Events(events)))


def name_face(editor, face_id, name):
    editor.apply_edit(lambda state: operations.name_face(state, editor.tracks, face_id, name))


def check_interval(editor, start, end):
    editor.apply_edit(lambda state: replace(state, checked=(*state.checked, Interval(start, end))))


def list_rows(directory):
    result = mien.load(directory)
    return [(event.onset, event.person, event.review) for event in result.events + result.rejected]


def read_table(directory):
    return pd.read_csv(directory / "events.tsv", sep="\t", dtype=str, keep_default_na=False)


def write_table(table, path):
    table.to_csv(path, sep="\t", index=False)


def test_names_discards_and_verdicts_follow_the_people_to_other_face_ids(tmp_path):
    editor = Editor(directory := save_analysis(tmp_path / "r/pair", (LEFT, RIGHT, POSTER)))
    name_face(editor, 0, "Child")
    name_face(editor, 1, "Parent")
    editor.apply_edit(lambda state: operations.discard_face(state, editor.tracks, 2))
    review_event(editor, 0, "rejected")
    event_id = editor.review.events[0].event_id
    save_analysis(directory, (POSTER, RIGHT, LEFT), delay=0.1)
    assert list_rows(directory) == [
        (1, "Child", "rejected"),
        (3.1, "Parent", None),
        (5.1, "Child", None),
    ]
    assert mien.load(directory).rejected[0].event_id == event_id


def test_checked_interval_ignores_later_detections(directory):
    check_interval(Editor(directory), 0, 4)
    save_analysis(directory, delay=0.7, extra_events=make_events("smile", [2, 6]))
    assert [row[0] for row in list_rows(directory)] == [1, 3, 5.7, 6]
    assert len(mien.load(directory).found) == 5


def test_added_event_replaces_its_later_detection(directory):
    add_event(Editor(directory), 7, "blink")
    save_analysis(directory, extra_events=make_events("blink", [7.01], duration=0.05))
    assert list_rows(directory)[-2:] == [(5, "face0", None), (7, "face0", "added")]


def test_annotations_of_an_untracked_person_return_with_them(directory):
    add_event(Editor(directory), 7, "blink", face_id=1)
    with pytest.warns(mien.MienWarning, match="1 annotations .* are kept"):
        save_analysis(directory, (LEFT,))
        assert not mien.load(directory).events.of_kind("blink")
    save_analysis(directory, (RIGHT, LEFT))
    assert mien.load(directory).events.of_kind("blink")[0].usual_x == pytest.approx(300, abs=2)


def test_anchor_does_not_move_to_a_later_person_in_the_same_position():
    tracks = make_static_tracks((LEFT,), SECONDS)
    anchor = FaceLocator(tracks).make_anchor(0, 1)
    assert FaceLocator(tracks.keeping(tracks.time > 1.3)).find_face(anchor, False) == 0
    assert FaceLocator(tracks.keeping(tracks.time > 4)).find_face(anchor, False) is None


def test_earlier_analysis_gives_the_earlier_table_and_restores_onto_the_same_people(directory):
    editor = Editor(directory)
    name_face(editor, 0, "Child")
    review_event(editor, 0, "accepted")
    expected = mien.rates(directory)
    save_analysis(directory, (RIGHT, LEFT), extra_events=make_events("nod", [7]))
    version = mien.history(directory)[-1]
    pd.testing.assert_frame_equal(mien.rates(version.path), expected)
    mien.restore(directory, 0)
    mien.restore(directory, version.number)
    assert list_rows(directory)[0] == (1, "Child", "accepted")


def test_table_from_an_earlier_analysis_edits_the_same_person(directory):
    table = read_table(directory)
    save_analysis(directory, (RIGHT, LEFT), delay=0.1)
    write_table(table.drop(index=0), directory / "events.tsv")
    assert list_rows(directory) == [
        (1, "face1", "rejected"),
        (3.1, "face0", None),
        (5.1, "face1", None),
    ]


def test_person_and_added_columns_are_imported_from_an_outdated_table(directory):
    table, editor = read_table(directory), Editor(directory)
    review_event(editor, 0, "rejected")
    editor.refresh_files()
    table["notes"], table["person"] = ["=unsure", "", ""], ["face0", "Bo", "Bo"]
    write_table(table, directory / "events.tsv")
    mien.export(directory)
    assert list_rows(directory) == [(1, "face0", "rejected"), (3, "Bo", None), (5, "Bo", "edited")]
    assert read_table(directory).notes.tolist() == ["'=unsure", "n/a", "n/a"]


def test_second_save_of_an_open_table_builds_on_the_first(directory):
    table = read_table(directory)
    for label in ("tilt", "shake", "nod"):
        table.loc[0, "trial_type"] = label
        write_table(table, directory / "events.tsv")
        assert mien.export(directory).result.events[0].trial_type == label


def test_conflicted_copy_is_merged_and_moved_to_the_history(directory):
    table = read_table(directory)
    write_table(table.drop(index=0), directory / "events.tsv")
    write_table(
        table.drop(index=1), copy := directory / "events (Bo's conflicted copy 2027-01-09).tsv"
    )
    assert len(mien.export(directory).result.rejected) == 2 and not copy.exists()


@pytest.mark.parametrize("cut_bytes", [3, 60])
def test_table_cut_inside_a_row_is_refused(directory, cut_bytes):
    path = directory / "events.tsv"
    path.write_bytes(path.read_bytes()[:-cut_bytes])
    with pytest.raises(mien.MienError, match="is cut off in line 4"):
        mien.rates(directory.parent)
    path.unlink()
    assert len(mien.export(directory).result.events) == len(read_table(directory)) == 3


def test_table_cut_inside_its_header_rejects_nothing(directory):
    path = directory / "events.tsv"
    path.write_bytes(path.read_bytes()[:40])
    with pytest.raises(mien.MienError, match="is cut off in line 1"):
        mien.rates(directory.parent)


def test_missing_detections_are_not_estimated_from_the_views(directory):
    review_event(Editor(directory), 0, "rejected")
    (directory / "tracks.npz").unlink()
    with pytest.raises(mien.MienError, match=r"tracks\.npz: is missing"):
        mien.export(directory)
    assert len(mien.load(save_analysis(directory)).rejected) == 1


def test_missing_summary_stops_a_study_and_a_rerun_keeps_the_annotations(directory):
    review_event(Editor(directory), 0, "rejected")
    (directory / "summary.json").unlink()
    with pytest.raises(mien.MienError, match="pair cannot be counted"):
        mien.rates(directory.parent)
    assert mien.load(save_analysis(directory)).rejected


def test_missing_log_file_stops_until_it_arrives_or_is_waived(directory, tmp_path):
    review_event(Editor(directory), 0, "rejected")
    mien.export(directory)
    (directory / "annotations").rename(tmp_path / "unsynced")
    with pytest.raises(mien.MienError, match="files in annotations are missing"):
        mien.rates(directory.parent)
    assert len(mien.export(directory, overwrite=True).result.rejected) == 1
    shutil.copytree(tmp_path / "unsynced", directory / "annotations", dirs_exist_ok=True)
    assert len(mien.load(directory).rejected) == 1


def test_two_second_coders_on_two_replicas_merge(directory, tmp_path):
    replica = shutil.copytree(directory, tmp_path / "laptop/pair")
    for path, coder in ((directory, "Ana"), (replica, "Bo")):
        coding = Coding(Events([Event(1, 1, coder, 0, nan, review="added")]))
        Editor(path).apply_edit(lambda state, pair=(coder, coding): state.with_coding(*pair))
        mien.export(path)
    shutil.copytree(replica, directory, dirs_exist_ok=True)
    coders = mien.export(directory).result.coders
    assert {name: coding.events[0].trial_type for name, coding in coders.items()} == {
        "Ana": "Ana",
        "Bo": "Bo",
    }


def test_copies_count_once_with_the_annotations_of_all(directory):
    review_event(Editor(shutil.copytree(directory, directory.with_name("old"))), 0, "rejected")
    review_event(Editor(directory), 1, "rejected")
    save_analysis(directory.with_name("stripped"), digest="b")
    with pytest.warns(mien.MienWarning, match="same recording as pair"):
        table = mien.rates(directory.parent)
    assert table[table.trial_type == "nod"]["count"].tolist() == [1, 0]


def test_results_of_different_settings_or_versions_are_not_pooled(directory):
    other = save_analysis(directory.with_name("other"), (LEFT,), digest="b", min_score=0.9)
    with pytest.raises(mien.MienError, match=r"other with .*min_score=0\.9; pair with"):
        mien.rates(directory.parent)
    summary = json.loads((save_analysis(other, (LEFT,), digest="b") / "summary.json").read_text())
    (other / "summary.json").write_text(json.dumps(summary | {"stages": {"events": "0"}}))
    with pytest.raises(mien.MienError, match="different ways"):
        mien.rates(directory.parent)
    assert "2 different ways" in mien.methods(directory.parent)


def test_own_label_is_divided_by_the_checked_time_in_any_spelling(directory):
    editor = Editor(directory)
    for onset, label in ((0.5, "Lip press"), (2, "lip-press"), (6, "lip_press")):
        add_event(editor, onset, label)
    check_interval(editor, 0, 4)
    check_interval(Editor(save_analysis(directory.with_name("z"), (LEFT,), digest="b")), 0, 8)
    with pytest.warns(mien.MienWarning, match="1 events .* outside the checked intervals"):
        table = mien.rates(directory.parent, every=4)
    rows = table[table.trial_type.str.contains("ip") & (table.face_id == 0)]
    assert rows.trial_type.nunique() == 1
    assert rows.per_minute.tolist() == pytest.approx([30, nan, 0, 0], nan_ok=True)
    assert rows["count"].isna().tolist() == [False, True, False, False]


def test_added_event_replaces_a_later_detection_in_another_spelling(directory):
    add_event(Editor(directory), 7, "lip-press")
    save_analysis(directory, extra_events=make_events("Lip press", [7.01], duration=0.05))
    assert list_rows(directory)[-2:] == [(5, "face0", None), (7, "face0", "added")]


def test_spellings_of_a_label_are_one_type_in_compare_and_teach(directory):
    editor = Editor(directory)
    for onset, label in ((0.5, "Lip press"), (2, "lip-press"), (6, "lip_press")):
        add_event(editor, onset, label)
    reference = Events(Event(time, 0.04, "LIP PRESS", 0, nan, review="added") for time in (0.5, 2))
    editor.apply_edit(lambda state: state.with_coding("Ana", Coding(reference, (Interval(0, 8),))))
    check_interval(editor, 0, 8)
    editor.refresh_files()
    for agreement in (mien.compare(directory, reference), compare_coders(directory)):
        assert agreement.table.f1.filter(regex="(?i)press").tolist() == pytest.approx([0.8])
    assert mien.teach(directory).table.examples.to_dict() == {"Lip press": 3, "nod": 3}


def test_shared_methods_text_has_no_name_from_an_annotated_label(directory, tmp_path):
    name_face(editor := Editor(directory), 1, "Maria")
    add_event(editor, 7, "looks at Maria")
    coding = Coding(Events([Event(6, 1, "turns to Maria", 0, nan, review="added")]))
    coding = coding._replace(checked=(Interval(0, 8),))
    editor.apply_edit(lambda state: state.with_coding("Ana", coding))
    check_interval(editor, 0, 8)
    mien.share(directory, tmp_path / "shared")
    text = (tmp_path / "shared/methods.txt").read_text("utf-8")
    assert "Maria" not in text and "turns to person1" in text


def test_a_name_is_no_coding(directory):
    name_face(Editor(directory), 0, "Ana")
    assert "by hand" not in mien.methods(directory)
    with pytest.raises(mien.MienError, match="no reviewed events in a checked interval"):
        mien.teach(directory)


replica_indices = st.integers(0, 1)


class ReplicaStateMachine(RuleBasedStateMachine):
    """Each annotation is an event with a unique label, on the left or the right person."""

    def __init__(self):
        super().__init__()
        self.root = Path(tempfile.mkdtemp())
        first = save_analysis(self.root / "first/pair")
        self.replicas = [first, shutil.copytree(first, self.root / "second/pair")]
        self.expected = [{}, {}]  # for each replica, the x of each label's person
        self.open_tables, self.label_count = [None, None], 0

    def teardown(self):
        shutil.rmtree(self.root)

    def make_label(self, index, x):
        self.label_count += 1
        self.expected[index][label := f"mark{self.label_count}"] = round(x, -2)
        return self.label_count / 10, label

    @rule(index=replica_indices, face_id=st.integers(0, 1), is_refreshed=st.booleans())
    def annotate_event(self, index, face_id, is_refreshed):
        editor = Editor(self.replicas[index])
        add_event(editor, *self.make_label(index, editor.tracks.people[face_id].usual_x), face_id)
        assert editor.review == Editor(self.replicas[index]).review
        if is_refreshed:
            editor.refresh_files()

    @rule(index=replica_indices, is_swapped=st.booleans(), delay=st.sampled_from([0, 0.1, 0.9]))
    def repeat_analysis(self, index, is_swapped, delay):
        save_analysis(self.replicas[index], (RIGHT, LEFT) if is_swapped else (LEFT, RIGHT), delay)

    @rule(index=replica_indices)
    def open_table(self, index):
        self.open_tables[index] = read_table(self.replicas[index])

    @precondition(lambda self: any(table is not None for table in self.open_tables))
    @rule()
    def save_open_tables(self):
        for index, table in enumerate(self.open_tables):
            if table is not None:
                row = table[table.trial_type == "nod"].iloc[0].copy()
                row["onset"], row["trial_type"] = map(
                    str, self.make_label(index, float(row.usual_x))
                )
                row["duration"], row["event_id"] = "0.04", ""
                table.loc[len(table)] = row
                write_table(table, self.replicas[index] / "events.tsv")
                mien.export(self.replicas[index])

    @rule(source=replica_indices)
    def sync_log(self, source):
        if (path := self.replicas[source] / "annotations").exists():
            shutil.copytree(path, self.replicas[1 - source] / path.name, dirs_exist_ok=True)
        self.expected[1 - source] |= self.expected[source]

    @rule(index=replica_indices)
    def count_with_a_copy(self, index):
        directory = self.replicas[index]
        copy = shutil.copytree(directory, directory.with_name("pair - Copy"))
        assert len(find_recordings(directory.parent)) == 1
        shutil.rmtree(copy)

    @invariant()
    def check_annotations(self):
        for directory, expected in zip(self.replicas, self.expected, strict=True):
            events = mien.load(directory).events
            annotated = [
                (event.trial_type, round(event.usual_x, -2)) for event in events if event.review
            ]
            assert sorted(annotated) == sorted(expected.items())
            assert [event.trial_type for event in events if not event.review] == ["nod"] * 3


TestReplicaStateMachine = ReplicaStateMachine.TestCase
TestReplicaStateMachine.settings = settings(
    max_examples=8,
    stateful_step_count=14,
    phases=[Phase.generate],  # shrinking takes minutes
)
