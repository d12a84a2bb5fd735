"""The continuous measures of `rates`, pooled trials, and the summary of flags."""

from dataclasses import replace

import numpy as np
import pytest
from support.synthetic_study import make_events, make_static_tracks, save_result

import mien
from mien.core.intervals import Interval
from mien.statistics.rates import RateScope, compute_rate_columns
from mien.statistics.roles import find_voice_intervals
from mien.statistics.summaries import Exposure, summarize_faces
from mien.study.tables import compute_responses


def compute_blocks(tracks, events, by_speech=False):
    faces = summarize_faces(tracks, events, ["nod"])
    scope = RateScope([*faces[0].counts], [], ())
    voice, windows = find_voice_intervals(tracks) if by_speech else None, [Interval(0, 20)]
    return [
        block
        for face in faces
        for block in compute_rate_columns(tracks, events, face, windows, voice, scope)
    ]


def test_continuous_measures_equal_their_definitions():
    tracks = make_static_tracks([(100, 80)], 20, aperture_left=0.3, aperture_right=0.2)
    wave = np.sin(np.pi * tracks.time)
    tracks = replace(tracks, pose=np.c_[10 * wave, 0 * wave, 0 * wave])
    tracks = tracks.with_curves({"smile": 0.5 + 0.2 * wave})
    (block,) = compute_blocks(tracks, mien.Events(make_events("nod", [1, 2, 19], duration=2)))
    assert block["time_fraction"].item() == pytest.approx(4 / 20, abs=0.002)
    assert block["head_energy"].item() == pytest.approx((10 * np.pi) ** 2 / 2, rel=0.02)
    # The mean of the smile's standard deviation and the mouth's, which is 0.
    assert block["expressiveness"].item() == pytest.approx(0.2 / np.sqrt(2) / 2, abs=0.001)
    assert block["lid_asymmetry"].item() == pytest.approx(0.2)


def test_instants_have_a_role():
    events = make_events("nod", [1.01, 5.01, 10, 12.01], duration=0)
    events += make_events("speaking", [4], duration=2) + make_events("speaking", [10], 1, 2)
    tracks = make_static_tracks([(100, 80), (300, 80)], 20)
    blocks = compute_blocks(tracks, mien.Events(events), True)
    counts = {item["role"].item(): item["count"].item() for item in blocks if item["face_id"] == 0}
    assert counts == {"speaking": 1, "listening": 1, "silence": 2}


@pytest.fixture(scope="module")
def trials(tmp_path_factory):
    """Trials of 10 s. The infant smiles 0.4 s after the parent's nod, but only in `joke`."""
    root, lines = tmp_path_factory.mktemp("trials"), ["input,Participant,condition"]
    for index in range(8):
        onset, is_joke = 2 + index / 2, index < 5
        smile_onset = onset + 0.4 if is_joke else onset - 2
        events = make_events("nod", [onset], duration=0.2 * (1 + index))
        events += make_events("smile", [smile_onset], 1)
        save_result(root, f"t{index}", events, names="Parent,Infant", seconds=10)
        lines.append(f"t{index},01,{'joke' if is_joke else 'control'}")
    (root / "trials.csv").write_text("\n".join(lines))
    return root / "results", root / "trials.csv"


def test_rates_are_pooled_by_columns_of_the_sheet(trials):
    table = mien.rates(trials[0], recordings=trials[1], by="participant,condition")
    nods = table.query("person == 'Parent' and trial_type == 'nod'").set_index("condition")
    columns = ["recordings", "count", "seconds_observed", "per_minute", "mean_duration"]
    assert nods.loc["joke", columns].tolist() == pytest.approx([5, 5, 50, 6, 0.6])
    assert nods.time_fraction["control"] == pytest.approx(0.14, abs=0.003)
    assert nods.participant.tolist() == ["01", "01"]
    with pytest.raises(mien.MienError, match=r"found no header with .* age"):
        mien.rates(trials[0], recordings=trials[1], by="age")


def test_pooling_keeps_speech_roles_apart(tmp_path):
    for index in range(2):
        events = make_events("speaking", [0], duration=2 + 2 * index)
        events += make_events("speaking", [5], 1, duration=3)
        events += make_events("nod", [1, 6, 7][: 2 + index])
        results = save_result(tmp_path, f"t{index}", events, names="Parent,Infant", seconds=10)
    (sheet := tmp_path / "trials.csv").write_text("input,participant\nt0,a\nt1,a\n")
    table = mien.rates(results, recordings=sheet, by="participant", by_speech=True)
    nods = table.query("person == 'Parent' and trial_type == 'nod'").set_index("role")
    assert nods["count"].to_dict() == {"speaking": 2, "listening": 3, "silence": 0}
    assert nods.seconds_observed.tolist() == pytest.approx([6, 6, 8], abs=0.1)
    assert nods.time_fraction.tolist() == pytest.approx([1 / 6, 1.5 / 6, 0], abs=0.02)


def test_window_sums_allow_empty_and_overlapping_windows():
    exposure = Exposure(np.arange(4.0), {"face": np.array([1.0, 2, 4, 8])})
    edges = np.array([(-2, -1), (0, 2), (1, 9), (2.2, 2.4), (5, 6)]).T
    assert exposure.sum_windows(edges)["face"].tolist() == [0, 3, 14, 0, 0]
    assert not exposure.select_rows(np.zeros(4, bool)).sum_windows(edges)["face"].any()


def test_pooled_trials_have_a_p_value(trials):
    single = mien.follows(trials[0], "nod", "smile", lag=3)
    assert single.p.isna().all() and "pool trials with --by" in single.note[0]
    table = mien.follows(trials[0], "nod", "smile", lag=3, recordings=trials[1], by=["condition"])
    rows = table.query("leader == 'Parent'").set_index("condition")
    assert rows.followed.to_dict() == {"joke": 5, "control": 0}
    assert rows.chance["joke"] == pytest.approx(0.3, abs=0.02)
    assert rows.p["joke"] == pytest.approx(0.3**5, abs=0.004) and rows.p["control"] == 1


def test_response_peaks_at_the_delay(trials):
    edges, totals = compute_responses(trials[0], ("nod", "smile"), 1, trials[1], "condition")
    counts, seconds = totals["Parent → Infant, joke"]
    peak = counts.argmax()
    assert (edges[peak], counts[peak], seconds[peak]) == pytest.approx((0.25, 5, 1.25))


def test_flags_are_printed_once_per_type(trials, run_cli):
    (line,) = run_cli("rates", trials[0]).stderr.splitlines()
    assert "seen for only 10 s" in line and "and 13 more" in line
