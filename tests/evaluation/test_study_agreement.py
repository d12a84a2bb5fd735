"""Agreement over a study, with each statistic checked against a reference implementation."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pympi
import pytest
from scipy import stats
from sklearn import metrics
from statsmodels.formula.api import ols
from statsmodels.stats.anova import anova_lm
from support import factories
from support.synthetic_study import make_events, save_result

import mien
from mien.core.events import Event, Events
from mien.core.intervals import Interval
from mien.core.summary import TrainingRecord
from mien.evaluation.agreement import Sample, score_samples

LABELS = ["nod", "shake", "(none)"]


@pytest.fixture(scope="module")
def slot_labels():
    """The (coded, found) label indices of 60 one-second slots, for each of 12 people."""
    rng = np.random.default_rng(0)
    coded = np.array([rng.choice(3, 60, p=[p, 0.1, 0.9 - p]) for p in np.linspace(0.1, 0.6, 12)])
    is_error = rng.random(coded.shape) < rng.uniform(0.1, 0.6, (12, 1))
    return coded, np.where(is_error, rng.integers(0, 3, coded.shape), coded)


@pytest.fixture(scope="module")
def agreement(slot_labels):
    def convert_labels(indices):
        return Events(Event(t, 1, LABELS[i], 0, 1) for t, i in enumerate(indices) if i < 2)

    samples = [
        Sample(convert_labels(found), convert_labels(coded), [Interval(0, 60)], "v", f"p{index}")
        for index, (coded, found) in enumerate(zip(*slot_labels, strict=True))
    ]
    return score_samples(samples, LABELS[:2])


def test_f1_kappa_and_confusion_equal_scikit_learn(agreement, slot_labels):
    coded, found = (labels.ravel() for labels in slot_labels)
    assert agreement.table.f1["nod"] == pytest.approx(metrics.f1_score(coded == 0, found == 0))
    expected_kappa = metrics.cohen_kappa_score(coded == 0, found == 0)
    assert agreement.table.kappa["nod"] == pytest.approx(expected_kappa)
    expected_counts = metrics.confusion_matrix(coded, found)
    expected_counts[2, 2] = 0
    assert agreement.confusion.to_numpy().tolist() == expected_counts.tolist()


def test_icc_and_limits_equal_an_analysis_of_variance(agreement, slot_labels):
    coded, found = ((labels == 0).sum(1) for labels in slot_labels)
    data = pd.DataFrame({"rate": np.r_[coded, found], "person": [*range(12)] * 2})
    model = ols("rate ~ C(person) + C(rater)", data.assign(rater=np.repeat([0, 1], 12))).fit()
    people, raters, residual = anova_lm(model).mean_sq
    expected_icc = (people - residual) / (people + residual + 2 * (raters - residual) / 12)
    score = agreement.scores[0]
    assert score.icc == pytest.approx(expected_icc)
    expected_limits = stats.norm.interval(0.95, np.mean(found - coded), stats.tstd(found - coded))
    assert (score.loa_low, score.loa_high) == pytest.approx(expected_limits, abs=1e-3)


def test_interval_equals_scipy_bootstrap_over_people(agreement, slot_labels):
    coded, found = (labels == 0 for labels in slot_labels)
    expected = stats.bootstrap(
        ((coded & found).sum(1), coded.sum(1) + found.sum(1)),
        lambda matched, total, axis: 2 * matched.sum(axis) / total.sum(axis),
        paired=True,
        method="percentile",
        rng=1,
    ).confidence_interval
    score = agreement.scores[0]
    assert agreement.resampled == (12, "people")
    assert (score.f1_low, score.f1_high) == pytest.approx(tuple(expected), abs=0.01)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    root = tmp_path_factory.mktemp("study")
    detections = make_events("nod", [1, 5]) + make_events("nod", [3], 1)
    for name in ("x.joke1.rep3", "x.joke1", "uncoded"):
        save_result(root, name, detections, names="Parent,Infant", seconds=10)
    return root / "results"


ROWS = [
    ("x.joke1.rep3", "Parent", 1),
    ("x.joke1.rep3", "Parent", 5),
    ("x.joke1.rep3", "infant", 8),
    ("x.joke1", "Parent", 1),
]


def write_sheet(path, rows):
    lines = [f"{video},{subject},{onset},0.5,nod\n" for video, subject, onset in rows]
    path.write_text("video,subject,onset,duration,label\n" + "".join(lines))
    return path


def get_counts(agreement):
    rows = agreement.by_person[["coded", "found", "matched"]].droplevel("kind")
    return {name: row.tolist() for name, row in rows.iterrows()}


def test_sheet_and_directory_are_scored_by_person(results, tmp_path):
    sheet = write_sheet(tmp_path / "sheet.csv", ROWS)
    (directory := tmp_path / "codings").mkdir()
    for video in ("x.joke1.rep3", "x.joke1"):
        document = pympi.Eaf()
        for index, (_, subject, onset) in enumerate(row for row in ROWS if row[0] == video):
            if subject not in document.tiers:
                document.add_tier(subject, part=subject)
            document.add_annotation(subject, 1000 * onset, 1000 * onset + 500 + index, "nod")
        document.to_file(str(directory / f"{video}.eaf"))
    for codings in (sheet, directory):
        with pytest.warns(mien.MienWarning, match="no coding of 1 of 3 recordings"):
            agreement = mien.compare(results, codings)
        # The infant has no row for x.joke1, and the detection there is a false positive.
        assert get_counts(agreement) == {"Parent": [3, 4, 3], "Infant": [1, 2, 0]}
        assert agreement.resampled == (4, "person-recordings")


def test_command_writes_json_table_and_plot(results, tmp_path, run_cli):
    sheet = write_sheet(tmp_path / "sheet.csv", ROWS)
    files = "-o", tmp_path / "scores.tsv", "--plot", tmp_path / "scores.png"
    output = json.loads(run_cli("compare", results, sheet, "--json", *files).stdout)
    (score,) = output["scores"]
    assert score["f1_low"] < score["f1"] == 0.6 < score["f1_high"] and score["icc"] > 0
    assert [(e["input"], e["onset"]) for e in output["missed"]] == [("x.joke1.rep3.mp4", 8)]
    assert pd.read_csv(files[1], sep="\t").person.tolist() == ["all", "Parent", "Infant"]
    assert files[3].stat().st_size > 10_000


@pytest.mark.filterwarnings("ignore::mien.MienWarning")
def test_subject_and_coded_intervals_select_within_a_study(results, tmp_path):
    sheet = write_sheet(tmp_path / "sheet.csv", ROWS)
    assert get_counts(mien.compare(results, sheet, subject="infant")) == {"Infant": [1, 2, 0]}
    sheet.write_text(sheet.read_text() + "x.joke1,,0,2,coded\n")
    assert get_counts(mien.compare(results, sheet)) == {"Parent": [3, 3, 3], "Infant": [1, 1, 0]}


@pytest.mark.filterwarnings("ignore::mien.MienWarning")
def test_methods_text_has_the_agreement_and_no_names(results, tmp_path):
    assert "no agreement yet" in mien.methods(results)
    text = mien.methods(results, write_sheet(tmp_path / "sheet.csv", ROWS))
    assert "For nod (4 coded), F1 = 0.60 [" in text and "over 4 person-recordings" in text
    assert "Nod: the head swings" in text and "Shrout, P. E." in text and "Infant" not in text


def test_ambiguous_study_codings_raise(results, tmp_path):
    (sheet := tmp_path / "sheet.csv").write_text("onset,label\n1,nod\n")
    with pytest.raises(mien.MienError, match="matches none of the results"):
        mien.compare(results, sheet)
    sheet.write_text("observation_id,video,onset,label\nAnn,x.joke1,1,nod\nBen,x.joke1,1,nod\n")
    with pytest.raises(mien.MienError, match="has several codings"):
        mien.compare(results, sheet)


def test_time_out_of_view_is_not_counted(tmp_path):
    (source := tmp_path / "v.mp4").write_text("v")
    result = factories.make_analysis(source, Events(make_events("nod", [1])), face_count=1)
    agreement = mien.compare(result, make_events("nod", [1, 4]))
    assert (agreement.scores[0].f1, agreement.unobserved_count) == (1, 1)
    assert agreement.seconds == pytest.approx(4.5, abs=1e-3)


def test_taught_types_are_scored_outside_their_training_intervals(tmp_path):
    (source := tmp_path / "v.mp4").write_text("v")
    events = Events(make_events("nod", [1, 3]) + make_events("smile", [1]))
    result = factories.make_analysis(source, events, face_count=1)
    training = {"kinds": ["nod"], "intervals": [[0, 2]]}
    result = replace(result, summary=result.summary | {"training": training})
    assert result.summary_record.training == TrainingRecord(["nod"], [(0, 2)])
    agreement = mien.compare(result, events)
    assert agreement.table.coded.to_dict() == {"nod": 1, "smile": 1, "all": 2}
    assert agreement.training_seconds == pytest.approx(2)
