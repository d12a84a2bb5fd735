"""The reliability paragraph of `mien methods`. It names no person and no coder."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from math import isnan

from mien.core.errors import MienError
from mien.core.intervals import intersect_intervals
from mien.core.settings import PathLike
from mien.evaluation.agreement import Agreement, Score
from mien.evaluation.comparison import Options
from mien.evaluation.metrics import MIN_OVERLAP, TOLERANCE_SECONDS
from mien.study.agreement import (
    FIRST,
    MIEN,
    Review,
    compare,
    compare_reviews,
    list_second_coders,
    read_reviews,
)
from mien.study.recordings import Recording

STATISTICS_CITATIONS = (
    "Bland, J. M., & Altman, D. G. (1986). Statistical methods for assessing agreement between two "
    "methods of clinical measurement. The Lancet, 327(8476), 307-310.",
    "Cohen, J. (1960). A coefficient of agreement for nominal scales. Educational and "
    "Psychological Measurement, 20(1), 37-46.",
    "Shrout, P. E., & Fleiss, J. L. (1979). Intraclass correlations: Uses in assessing rater "
    "reliability. Psychological Bulletin, 86(2), 420-428.",
)


def describe_reliability(
    recordings: list[Recording],
    results: PathLike,
    codings: PathLike | None,
    labels: Mapping[str, str] | None,
) -> tuple[str, bool]:
    """Return the paragraph, and whether it reports any agreement."""
    reviews = read_reviews(recordings)
    options = Options(labels, [], None, None, None, TOLERANCE_SECONDS, MIN_OVERLAP)
    comparisons = []
    if codings is not None:
        subject = "The events, after any corrections, were compared with a manual coding"
        comparisons.append((subject, compare(results, codings, labels)))
    pairs = {
        (MIEN, FIRST): "The uncorrected detections were compared with that coder's corrections"
    }
    for name in list_second_coders(reviews):
        pairs[FIRST, name] = "The first coder was compared with another"
    for names, subject in pairs.items():
        with suppress(MienError):  # there is no checked interval, or no event in one
            comparisons.append((subject, compare_reviews(reviews, names, options, results)))
    sentences = [*_describe_checking(recordings, reviews)]
    for subject, agreement in comparisons:
        sentences += _describe_agreement(subject, agreement)
    if comparisons:
        sentences.append(
            f"Events matched one to one at an intersection over union of {MIN_OVERLAP:g} or more, "
            f"or within {TOLERANCE_SECONDS:g} s for blinks and point events. Kappa is Cohen's, "
            "over time. The ICC is ICC(2,1) of the rates of each person in each recording."
        )
    else:
        sentences.append(
            "[This study has no agreement yet. Check intervals in mien review, or pass --codings.]"
        )
    return " ".join(["Reliability.", *sentences]), bool(comparisons)


def _describe_checking(recordings: list[Recording], reviews: list[Review]) -> Iterator[str]:
    faces = (face for recording in recordings for face in recording.summary.faces)
    total_seconds, seconds = sum(face.observed_seconds["face"] for face in faces), 0.0
    for review in reviews:
        for face_id, tracked in (review.context.tracked or {}).items():
            checked = [item for item in review.codings[FIRST][1] if item.face_id in (None, face_id)]
            seconds += sum(item.duration for item in intersect_intervals(checked, tracked))
    if seconds and total_seconds:
        yield (
            f"A coder checked {seconds / 60:.1f} of {total_seconds / 60:.1f} person-minutes "
            f"({min(seconds / total_seconds, 1):.0%}), with mien's detections in view."
        )


def _describe_agreement(subject: str, agreement: Agreement) -> Iterator[str]:
    extent = f"{agreement.seconds / 60:.1f} person-minutes in which the face was tracked"
    yield f"{subject}, over {extent}."
    if agreement.training_seconds:
        minutes = f"{agreement.training_seconds / 60:.1f}"
        yield f"Taught types were not scored in the {minutes} of these that were used for teaching."
    unit_count, unit_name = agreement.resampled
    if unit_count > 1:
        yield f"Brackets give 95% percentile bootstrap intervals over {unit_count} {unit_name}."
    yield from map(_describe_score, agreement.scores[:-1] or agreement.scores)


def _describe_score(score: Score) -> str:
    if isnan(score.f1):
        return f"[For {score.kind}, check intervals that the coder was not taught on.]"
    statistics = (
        ("F1", score.f1, score.f1_low, score.f1_high),
        ("kappa", score.kappa, score.kappa_low, score.kappa_high),
        ("ICC", score.icc, score.icc_low, score.icc_high),
    )
    parts = [
        f"{name} = {value:.2f}" + ("" if isnan(low) else f" [{low:.2f}, {high:.2f}]")
        for name, value, low, high in statistics
        if not isnan(value)
    ]
    if not isnan(score.loa_low):
        parts.append(f"limits of agreement {score.loa_low:.2f} to {score.loa_high:.2f} per minute")
    return f"For {score.kind} ({score.reference_count} coded), {', '.join(parts)}."
