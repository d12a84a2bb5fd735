"""Train classifiers on synthetic codings, and check their predictions."""

import shutil
import warnings
from dataclasses import replace

import numpy as np
import pympi
import pytest
import synthetic_lab as lab
from hypothesis import given
from hypothesis import strategies as st

import mien
from mien.core.events import Event, Events
from mien.core.intervals import Interval
from mien.demo.scripts import ScriptedEvent, synthesize_motion
from mien.events.classifier import LabelRule, load_classifier
from mien.events.classifier_features import select_features
from mien.learning.segments import (
    LabeledTrack,
    compute_max_gap,
    extract_segments,
    infer_labeled_intervals,
)
from mien.learning.training import _build_unrefined_rule, find_best_threshold, fit_logistic
from mien.storage.editor import Editor

GAZE = "Blick nach unten"
pytestmark = pytest.mark.filterwarnings("ignore:.*no landmarks")


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Three coded conversations, a classifier trained on them, and a held-out conversation."""
    directory = tmp_path_factory.mktemp("study")
    for seed in range(3):
        lab.write_conversation(directory / f"talks/{seed}.csv", seed)
    teaching = mien.teach(directory / "talks", directory / "talks")
    teaching.save(directory / "lab.npz")
    return directory, teaching, lab.write_conversation(directory / "new.csv", 9)


def test_classifier_generalizes_to_a_new_person(study):
    directory, _, reference = study
    untaught = mien.analyze(directory / "new.csv").events
    taught = mien.analyze(directory / "new.csv", coder=directory / "lab.npz").events
    assert lab.compute_f1(untaught, reference, "nod") < 0.9
    assert [lab.compute_f1(taught, reference, label) for label in ("nod", GAZE)] == [1, 1]
    for predicted, event in zip(taught.of_kind(GAZE), reference.of_kind(GAZE), strict=True):
        assert (predicted.onset, predicted.end) == pytest.approx((event.onset, event.end), abs=0.35)
    assert all(10 <= nod.amplitude <= 17 and nod.cycles == 2 for nod in taught.of_kind("nod"))
    assert taught.of_kind("shake") == untaught.of_kind("shake")


def test_result_reports_builtin_and_trained_f1(study):
    _, teaching, _ = study
    table = teaching.table
    assert table.is_taught.to_dict() == {GAZE: True, "nod": True, "shake": False}
    assert table.untaught_f1["nod"] < 0.8 < 0.95 < table.taught_f1["nod"]
    assert np.isnan(table.untaught_f1[GAZE])
    assert (teaching.group_count, teaching.labeled_seconds) == (3, pytest.approx(360, abs=1))


def test_new_output_directory_warns_of_the_corrections_in_the_old_one(study, tmp_path):
    source, options = study[0] / "new.csv", {"coder": study[0] / "lab.npz", "jobs": 1}
    mien.analyze_all(source, tmp_path / "results", jobs=1)
    Editor(tmp_path / "results/new").apply_edit(lambda state: replace(state, names={0: "Ana"}))
    with pytest.warns(mien.MienWarning, match="taught: lacks the corrections .* in .*results;"):
        mien.analyze_all(source, tmp_path / "taught", **options)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*lacks the corrections")
        assert not mien.analyze_all(source, tmp_path / "results", **options).failures


def test_taught_time_is_not_scored(study, tmp_path):
    directory = study[0]
    for source in (directory / "talks/0.csv", directory / "new.csv"):
        mien.analyze(source, coder=directory / "lab.npz").save(tmp_path / source.stem)
    taught = mien.compare(tmp_path / "0", directory / "talks/0.tsv").table.coded
    assert taught["nod"] == 0 < taught["shake"]
    assert mien.compare(tmp_path / "new", study[2]).table.f1["nod"] == 1
    assert f"our own coding (for {GAZE} and nod)" in mien.methods(tmp_path)


def test_files_of_one_named_person_are_one_group(study):
    talks = study[0] / "talks"
    inputs = talks / "0.csv", talks / "1.csv"
    assert mien.teach(inputs, talks, kinds=["nod"], names=["Ann"]).group_count == 1


def test_training_is_deterministic(study, tmp_path):
    directory = study[0]
    mien.teach(directory / "talks", directory / "talks").save(tmp_path / "again.npz")
    assert (tmp_path / "again.npz").read_bytes() == (directory / "lab.npz").read_bytes()


def test_online_window_gives_the_offline_events(study):
    directory, teaching, _ = study
    result = mien.analyze(directory / "new.csv", coder=directory / "lab.npz")
    classifier, time = teaching.classifier, result.tracks.time
    for event in result.events.of_kind(GAZE)[-3:]:
        now = event.end + classifier.settle_seconds
        window = result.tracks[
            np.flatnonzero((time > now - classifier.history_seconds) & (time < now))
        ]
        latest = mien.find_events(window, detectors=[classifier]).of_kind(GAZE)[-1]
        assert (latest.onset, latest.end) == pytest.approx((event.onset, event.end), abs=0.2)


@pytest.mark.parametrize("has_marker", [False, True])
def test_unlabeled_time_is_excluded_from_training(tmp_path, has_marker):
    reference = lab.write_conversation(tmp_path / "talk.csv", 0, seconds=200)
    early = [event for event in reference if event.end < 120]
    markers = [Event(0, 120, "Coded", 0, 1)] if has_marker else []
    lab.write_coding(tmp_path / "talk.tsv", early + markers)
    teaching = mien.teach(tmp_path / "talk.csv", tmp_path)
    assert teaching.labeled_seconds == pytest.approx(120, abs=0.1 if has_marker else 10)
    assert "Coded" not in teaching.table.index
    predicted = mien.analyze(tmp_path / "talk.csv", detectors=[teaching.classifier]).events
    assert lab.compute_f1(predicted, reference, GAZE) > 0.9


def test_long_facial_label_is_learned_from_short_clips(tmp_path):
    for seed in range(12):
        lab.write_sentence(tmp_path / f"clips/{seed}.csv", seed)
    teaching = mien.teach(tmp_path / "clips", tmp_path / "clips")
    assert teaching.classifier.feature_groups == ("face",)
    for seed in range(20, 23):
        reference = lab.write_sentence(tmp_path / "new.csv", seed)
        predicted = mien.analyze(tmp_path / "new.csv", detectors=[teaching.classifier]).events
        predicted = predicted.of_kind("wh_question")
        assert len(predicted) == len(reference)
        assert all(event.overlap(reference[0]) > 1.5 for event in predicted)
    teaching.save(tmp_path / "coder.npz")
    lab.write_conversation(tmp_path / "pose.csv", 0, seconds=10)
    with pytest.raises(mien.MienError, match="needs the face's 68 points for 'wh_question'"):
        mien.analyze(tmp_path / "pose.csv", coder=tmp_path / "coder.npz")


def test_overlapping_elan_labels_and_point_events_are_learned(tmp_path):
    reference = lab.write_conversation(tmp_path / "talk.csv", 1, seconds=200)
    elan = pympi.Elan.Eaf()
    for tier in ("gesture", "gaze"):
        elan.add_tier(tier)
    for event in reference:
        bounds = round(1000 * event.onset), round(1000 * event.end)
        elan.add_annotation("gesture", *bounds, "movement")
        if event.trial_type == GAZE:
            elan.add_annotation("gaze", *bounds, "down")
    (tmp_path / "elan").mkdir()
    elan.to_file(str(tmp_path / "elan/Talk.eaf"))
    teaching = mien.teach(tmp_path / "talk.csv", tmp_path / "elan", {"down": "gaze_down"})
    assert (teaching.table.taught_f1[["gaze_down", "movement"]] > 0.85).all()
    shakes = reference.of_kind("shake")
    point_events = [Event(shake.middle, 0, "no", 0, 1) for shake in shakes]
    lab.write_coding(tmp_path / "talk.tsv", point_events)
    assert mien.teach(tmp_path / "talk.csv", tmp_path / "talk.tsv").table.taught_f1["no"] > 0.85


def test_reviewed_results_train_on_checked_intervals(tmp_path):
    reference = lab.write_conversation(tmp_path / "talk.csv", 2, seconds=300)
    mien.analyze(tmp_path / "talk.csv").save(tmp_path / "results/talk")
    with pytest.raises(mien.MienError, match="has no reviewed events"):
        mien.teach(tmp_path / "results")

    def reject_small_nods(state):
        events = [
            replace(event, review="rejected") if event.amplitude < 6 and event.end < 200 else event
            for event in state.events
        ]
        return replace(state, events=Events(events), checked=(Interval(0, 200),))

    Editor(tmp_path / "results/talk").apply_edit(reject_small_nods)
    teaching = mien.teach(tmp_path / "results")
    assert teaching.labeled_seconds == pytest.approx(200, abs=0.1)
    predicted = mien.analyze(tmp_path / "talk.csv", detectors=[teaching.classifier]).events
    assert lab.compute_f1(predicted, reference, "nod") > 0.95


@pytest.mark.parametrize(("min_coded_degrees", "expected_f1"), [(0, 1), (10, 2 / 3)])
def test_unrefined_rule_reports_the_first_stage_alone(min_coded_degrees, expected_f1):
    time = np.arange(0, 16, 1 / 30)
    script = [ScriptedEvent("nod", 2 + 3 * index, 1, 6 + 6 * (index % 2), 2) for index in range(4)]
    tracks = mien.Tracks.from_arrays(time, synthesize_motion(script, time)[0])
    reference = Events(item.to_event() for item in script if item.degrees > min_coded_degrees)
    track = LabeledTrack("Ann", tracks, reference, [Interval(0, 16)])
    (segment,) = extract_segments(track, ("head",), select_features([tracks]))
    fitted = LabelRule("nod", ("head",), 0, 1.0, "nod", 0.35, (-9, 0.1, 0), min_score=0.99)
    for probability in (0.0, 1.0):
        held_out = np.full(len(segment.features.time), probability)
        rule, f1 = _build_unrefined_rule(fitted, [segment], [held_out])
        assert f1 == pytest.approx(expected_f1)
    assert rule == LabelRule("nod", ("head",), 0, 1.0, "nod", 1, min_score=rule.min_score)


def test_command_reports_labels_and_does_not_overwrite(run_cli, tmp_path):
    reference = lab.write_conversation(tmp_path / "talk.csv", 0, seconds=60)
    lab.write_coding(tmp_path / "talk.tsv", [*reference, Event(3, 0.5, "cough", 0, 1)])
    command = "teach", tmp_path / "talk.csv", "--codings", tmp_path, "-o", tmp_path / "lab.npz"
    process = run_cli(*command)
    (cough,) = (line for line in process.stdout.splitlines() if "cough" in line)
    assert cough.split()[:4] == ["cough", "1", "n/a", "n/a"]
    assert "too few examples" in cough
    assert GAZE in load_classifier(tmp_path / "lab.npz").kinds
    rerun = run_cli(*command)
    assert (rerun.returncode, "already exists" in rerun.stderr) == (1, True)


def test_unusable_training_data_raises_with_its_cause(study, tmp_path):
    table = shutil.copy(study[0] / "new.csv", tmp_path / "talk.csv")
    with pytest.raises(mien.MienError, match="give its coding with --codings"):
        mien.teach(table)
    with pytest.raises(mien.MienError, match="has no coding for 'talk'"):
        mien.teach(table, tmp_path)
    late = [Event(900 + onset, 1, "nod", 0, 1) for onset in range(5)]
    problems = {"hold no events": [], "3 examples": [Event(2, 1, "nod", 0, 1)], "no coded": late}
    for problem, events in problems.items():
        lab.write_coding(tmp_path / "talk.tsv", events)
        with pytest.raises(mien.MienError, match=problem):
            mien.teach(table, tmp_path)
    shutil.copy(tmp_path / "talk.tsv", tmp_path / "talk.txt")
    with pytest.raises(mien.MienError, match="several codings"):
        mien.teach(table, tmp_path)


@pytest.mark.parametrize(
    ("name", "corrupted"),
    [
        ("head.entry", np.zeros((3, 2, 2))),
        ("head.exit_bias", np.full((3, 3), np.nan)),
        ("network.taps", np.zeros(3)),
        ("rules", np.array('[{"label": 3}]')),
        ("format_version", np.array(3)),
        ("curves", np.array("[1]")),
    ],
)
def test_corrupted_or_newer_classifier_raises(study, tmp_path, name, corrupted):
    np.savez(tmp_path / "bad.npz", **dict(np.load(study[0] / "lab.npz")) | {name: corrupted})
    with pytest.raises(mien.MienError, match=r"is damaged|newer mien"):
        load_classifier(tmp_path / "bad.npz")


@given(st.lists(st.floats(0, 990), max_size=30), st.floats(20, 300))
def test_labeled_intervals_contain_all_events_and_no_long_gap(onsets, max_gap):
    events = Events(Event(onset, 2, "nod", 0, 1) for onset in onsets)
    intervals = [interval[:2] for interval in infer_labeled_intervals(events, 0, 1000, max_gap)]
    for start, end in intervals:
        edges = [start, *(event.onset for event in events if start <= event.onset <= end), end]
        assert np.diff(edges).max() <= max_gap + 2
    assert all(any(start <= event.middle <= end for start, end in intervals) for event in events)


def test_sparse_coding_is_entirely_labeled():
    yawns = Events(Event(onset, 4, "yawn", 0, 1) for onset in (200, 380, 700))
    assert infer_labeled_intervals(yawns, 0, 1200, compute_max_gap([yawns])) == [Interval(0, 1200)]


def test_logistic_fit_is_calibrated_and_threshold_maximizes_f1():
    rng = np.random.default_rng(0)
    features = np.column_stack([np.ones(5000), rng.normal(0, 2, 5000)])
    probability = 1 / (1 + np.exp(-features @ (-1, 0.7)))
    is_true = rng.random(5000) < probability
    fitted = fit_logistic(features, is_true, np.zeros(2), np.full(2, 0.1))
    assert fitted == pytest.approx((-1, 0.7), abs=0.07)

    def compute_f1(threshold):
        return (
            2
            * is_true[probability >= threshold].sum()
            / ((probability >= threshold).sum() + is_true.sum())
        )

    best = max(map(compute_f1, np.linspace(0, 0.9, 50)))
    assert compute_f1(find_best_threshold(probability, is_true, is_true.sum())) > best - 0.01
