"""Generate a paper's methods paragraph from the settings recorded in the results."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from math import inf

from msgspec import structs

from mien.core.events import EVENT_TYPES
from mien.core.settings import PathLike, Settings
from mien.core.summary import SettingsRecord, Summary
from mien.core.version import __version__
from mien.study.recordings import find_recordings
from mien.study.reliability import STATISTICS_CITATIONS, describe_reliability

# The figures of docs/benchmarks/, for this version with its default settings.
VIDEO_ACCURACY = {
    "blink": "F1 was 0.988 for blinks, in public videos of 215 blinks by people facing the camera",
    "nod": "balanced accuracy by camera shot was 0.77 for nods and 0.97 for shakes, in videos of "
    "conversation (the Box of Lies corpus)",
    "smile": "balanced accuracy by camera shot was 0.85 for smiles, in the Box of Lies corpus",
    "brow_raise": "balanced accuracy by camera shot was 0.82 for brow raises, in the Box of Lies "
    "corpus",
    "frown": "balanced accuracy by camera shot was 0.83 for frowns, in the Box of Lies corpus",
    "look_away": "balanced accuracy by camera shot was 0.88 for looks away, in the Box of Lies "
    "corpus",
    "speaking": "balanced accuracy by frame was 0.85 for speaking, in the Box of Lies corpus",
}
TRACKS_ACCURACY = {
    "nod": "F1 was 0.47 for nods and 0.43 for shakes, in tracks of the nose in natural "
    "conversation (the NOMCO corpus)",
    "brow_raise": "F1 was 0.83 for brow raises, in OpenFace tracks of five signers",
}
# A face beyond one of these is unlike those benchmarks: (quality measure, minimum, maximum, text).
BENCHMARK_RANGES = (
    ("side_on_degrees", 0, 30, "were mostly turned over 30 degrees from the camera"),
    ("face_pixels", 60, inf, "were under 60 pixels across"),
    ("frame_rate", 20, inf, "were filmed at under 20 frames a second"),
    ("share_head_seen", 0.8, 1, "were in view for under 80% of the time"),
)
SOFTWARE_CITATION = "The mien authors. mien (version {version}) [Computer software]. MIT licence."
ASM_CITATION = (
    "Kanaujia, A., Huang, Y., & Metaxas, D. (2006). Emblem detections by tracking facial "
    "features. Conference on Computer Vision and Pattern Recognition Workshop (CVPRW '06). "
    "doi:10.1109/CVPRW.2006.69"
)
SDM_CITATION = (
    "Xiong, X., & De la Torre, F. (2013). Supervised descent method and its applications to face "
    "alignment. IEEE Conference on Computer Vision and Pattern Recognition, 532-539."
)
OPENFACE_CITATION = (
    "Baltrušaitis, T., Zadeh, A., Lim, Y. C., & Morency, L.-P. (2018). OpenFace 2.0: Facial "
    "behavior analysis toolkit. IEEE International Conference on Automatic Face and Gesture "
    "Recognition, 59-66."
)


def methods(
    results: PathLike, codings: PathLike | None = None, labels: Mapping[str, str] | None = None
) -> str:
    """Generate the methods text for a paper.

    Parameters
    ----------
    results
        A result directory, or a directory of them.
    codings, labels
        A manual coding to report the agreement with, as for `compare`. By default, the agreement
        is that within the intervals that were checked in review.

    Returns
    -------
    str
        One paragraph per distinct version and settings, then the reliability and the citations.
    """
    groups = defaultdict(list)
    for recording in (recordings := find_recordings(results)):
        summary = recording.summary
        key = (
            summary.mien_version,
            summary.stages,
            _get_effective_settings(summary),
            summary.is_table,
        )
        groups[repr(key)].append(summary)
    paragraphs = [" ".join(_generate_sentences(summaries)) for summaries in groups.values()]
    if len(groups) > 1:
        paragraphs.insert(0, f"These results were made in {len(groups)} different ways.")
    citations = [text for group in groups.values() for text in _list_citations(group[0])]
    reliability, has_agreement = describe_reliability(recordings, results, codings, labels)
    citations += STATISTICS_CITATIONS if has_agreement else ()
    references = "\n- ".join(["Cite:", *dict.fromkeys(citations)])
    return "\n\n".join([*paragraphs, reliability, references])


def _get_effective_settings(summary: Summary) -> SettingsRecord:
    """Return the settings that affect the events, with files identified by digest."""
    saved = summary.settings
    return structs.replace(
        SettingsRecord.from_settings(Settings(method=saved.method, feature=saved.feature)),
        rules=saved.rules,
        min_score=saved.min_score,
        fps=saved.fps,
        detectors=saved.detectors,
        model=saved.model and (saved.model_digest or "unknown"),
        coder=saved.coder and (saved.coder_digest or "unknown"),
    )


def _generate_sentences(summaries: list[Summary]) -> Iterator[str]:
    first, settings = summaries[0], _get_effective_settings(summaries[0])
    faces = [face for summary in summaries for face in summary.faces]
    minutes = sum(summary.end - summary.start for summary in summaries) / 60
    recordings = _format_count(len(summaries), "recording")
    yield f"We analysed {recordings} ({minutes:.1f} minutes) with mien {first.mien_version}."
    yield _describe_tracking(first, settings)
    if settings.fps:
        yield f"Frames were taken to come at {settings.fps:g} a second."
    observed = {
        name for face in faces for name, rate in face.per_minute.items() if rate is not None
    }
    labels = [name for name in first.kinds if name in observed]
    taught = first.training.kinds if first.training else []
    if labels:
        detection = _describe_detection(settings, taught, first.training is not None)
        yield f"Events ({_format_list(labels)}) were found {detection}."
        yield from _define_event_types(labels, taught)
    if "speaking" in labels:
        audio_count = sum(bool(summary.sound) for summary in summaries)
        yield _describe_speech(audio_count, len(summaries))
    corrected = sum(bool(summary.corrected) for summary in summaries)
    if corrected:
        subset = _format_count(corrected, "recording")
        yield f"Events were reviewed and corrected by hand in {subset}."
    yield "Rates are per minute in which the part of the face concerned could be seen."
    if flagged := sum(bool(face.flags) for face in faces):
        total = _format_count(len(faces), "tracked face")
        yield f"mien flagged the quality of {flagged} of {total}."
    untaught = [name for name in labels if name not in taught]
    yield from _describe_accuracy(summaries, settings, untaught)


def _define_event_types(labels: list[str], taught: list[str]) -> Iterator[str]:
    builtin = [name for name in labels if name in EVENT_TYPES and name not in taught]
    for name in builtin:
        description = EVENT_TYPES[name].description
        yield f"{name.capitalize()}: {description[0].lower()}{description[1:]}"
    if custom := [name for name in labels if name not in builtin]:
        yield f"[Define {_format_list(custom)}, from your coding scheme.]"


def _describe_tracking(summary: Summary, settings: SettingsRecord) -> str:
    if summary.is_table:
        return "The faces' pose and landmarks came from OpenFace."
    if settings.method == "network":
        return "Faces were tracked with its bundled neural networks and optical flow."
    model = "an active shape model of our own" if settings.model else "its active shape model"
    fitter = "supervised descent" if settings.feature == "gradients" else "grey-level profiles"
    return f"Faces were tracked with {model}, fitted by {fitter}."


def _describe_detection(settings: SettingsRecord, taught: list[str], has_record: bool) -> str:
    sources = []
    for detector in settings.detectors:
        thresholds = [f"{name} = {value}" for name, value in detector.items() if name != "class"]
        values = ", ".join(thresholds)
        sources.append(f"the detector {detector['class']}" + (f" ({values})" if values else ""))
    if taught:
        sources.append(f"a classifier taught on our own coding (for {_format_list(taught)})")
    elif settings.coder and not has_record:  # release 0.2.0 did not record the types
        sources.append("a classifier taught on our own coding")
    if settings.rules == "paper":
        sources.append("the rules of Kanaujia, Huang and Metaxas")
    prefix = f"by {_format_list(sources)}, and otherwise " if sources else ""
    score = settings.min_score
    suffix = "" if score is None else f", keeping those that scored {score:g} or more"
    return f"{prefix}by mien's default detectors{suffix}"


def _describe_speech(audio_count: int, count: int) -> str:
    if audio_count == count:
        return "Speech was given to the face whose lips moved with the voice."
    if audio_count == 0:
        return "There was no sound, so speech was judged from the lips alone."
    subset = f"{audio_count} recordings"
    return f"Speech was judged from sound and lips in {subset}, and else from lips alone."


def _describe_accuracy(
    summaries: list[Summary], settings: SettingsRecord, event_types: list[str]
) -> Iterator[str]:
    """Quote the benchmarks of `event_types`, and say how these recordings differ from them."""
    summary = summaries[0]
    if summary.training:  # the coder has no effect on the other types
        settings = structs.replace(settings, coder=None)
    is_default = settings == SettingsRecord.from_settings(Settings(fps=settings.fps))
    figures = TRACKS_ACCURACY if summary.is_table else VIDEO_ACCURACY
    claims = [text for name, text in figures.items() if name in event_types]
    if summary.mien_version != __version__ or summary.live or not is_default or not claims:
        yield "mien's published accuracy does not cover this version and these settings."
        return
    yield (
        f"Against people's labels, in its developers' tests: {'; '.join(claims)}. Some thresholds "
        "were chosen on those same sets."
    )
    faces = [face for summary in summaries for face in summary.faces]
    differences = []
    for name, minimum, maximum, text in BENCHMARK_RANGES:
        values = (face.quality.get(name) for face in faces)
        if count := sum(value is not None and not minimum <= value <= maximum for value in values):
            differences.append(f"{count} of {len(faces)} faces {text}")
    if differences:
        yield f"Those figures may not hold for our recordings: {_format_list(differences)}."
    yield "[None of those sets is of infants or children: say if your participants are.]"


def _list_citations(summary: Summary) -> Iterator[str]:
    settings = _get_effective_settings(summary)
    yield SOFTWARE_CITATION.format(version=summary.mien_version)
    if summary.is_table:
        yield OPENFACE_CITATION
    if settings.method == "asm" or settings.rules == "paper":
        yield ASM_CITATION
    if settings.method == "asm" and settings.feature == "gradients":
        yield SDM_CITATION


def _format_count(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def _format_list(words: Iterable[str]) -> str:
    *leading, last = words
    return f"{', '.join(leading)} and {last}" if leading else last
