"""Detect speech: lip movement that correlates with a voice or, without audio, is syllabic."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mien.core.events import Detector, Event
from mien.core.pose import compute_local_rotation_steps
from mien.core.tracks import Tracks
from mien.events.curves import (
    compute_range,
    compute_rolling_quantile,
    convert_evidence_to_score,
    fill_short_gaps,
    find_extrema,
    find_runs,
    get_visible_curve,
    smooth_curve,
)
from mien.events.soundtrack import Soundtrack
from mien.events.speakers import LipCue, attribute_voice
from mien.events.syllables import (
    RMS_SECONDS,
    SAMPLE_RATE,
    compute_envelope,
    compute_local_rms,
    iterate_lip_intervals,
)

MIN_SPEECH_PROBABILITY, SPEECH_MARGIN_SECONDS = 0.3, 0.3  # a voice is within the margin of it
MIN_SPEECH_SECONDS = 0.2  # the attack of a musical note raises the probability for less time
CLEAR_SPEECH_PROBABILITY = 0.5  # above this, a voice need not exceed the noise floor
LOG_ODDS_PER_EVIDENCE = 6.0  # evidence is 1 at even odds, and rises by 1 with this
# With no learned voice, an utterance whose correlation is this far below the upper quartile of
# the person's speech is another's voice.
MAX_CORRELATION_DEFICIT = 0.4
# Consonants and pauses interrupt the periodicity of speech. Music is a run of voicing above
# `MUSIC_VOICING` for over `MAX_PERIODIC_SECONDS`, with a median above `MUSIC_MEDIAN_VOICING`.
MUSIC_VOICING, MUSIC_MEDIAN_VOICING, MAX_PERIODIC_SECONDS = 0.65, 0.98, 0.9
NOISE_RADIUS_SECONDS, PEAK_RADIUS_SECONDS = 6.0, 2.0
MIN_VOICING, MIN_VOICED_SECONDS = 0.6, 0.04
# Without audio, the lips must open and close twice, quickly, for at least `MIN_SILENT_SECONDS`.
MIN_EXTREMA, MAX_STROKE_SECONDS, MIN_SILENT_SECONDS = 5, 0.4, 0.5
ONSET_EVIDENCE = 0.5  # the fraction of the threshold at which an event starts and ends
NOISY_HEAD_SPEED = 20.0  # degrees per second: faster rotation adds noise to `mouth_open`


@dataclass(frozen=True)
class SpeechDetector(Detector):
    """Detects the intervals in which a face is speaking.

    Parameters
    ----------
    longest_pause_seconds, shortest_seconds : float
        Maximum pause within one event, and minimum duration of an event.
    above_noise_decibels : float
        Minimum level of a voice above the noise floor.
    below_peak_decibels : float
        Maximum level of a voice below the nearby peak. It excludes breaths.
    least_lip_movement, least_silent_lip_movement : float
        Minimum RMS of `mouth_open` at the syllable rate, with and without audio.
    least_silent_opening : float
        Minimum range of `mouth_open` without audio. The noise of a still mouth is smaller.
    least_match : float
        Minimum correlation between the lips and the loudness.
    """

    longest_pause_seconds: float = 0.8
    shortest_seconds: float = 0.25
    above_noise_decibels: float = 3.0
    below_peak_decibels: float = 35.0
    least_lip_movement: float = 0.008
    least_silent_lip_movement: float = 0.013
    least_silent_opening: float = 0.08
    least_match: float = -0.1

    kinds = ("speaking",)
    interval_seconds = 0.3

    @property
    def settle_seconds(self) -> float:
        """The longest pause, and the time that it takes to detect that speech has resumed."""
        return self.longest_pause_seconds + 0.2

    def find(self, stretch: Tracks) -> Iterator[Event]:
        """Yield the speech intervals of a face with no other face in view."""
        return self.find_in_company(stretch, ())

    def find_in_company(self, stretch: Tracks, company: Iterable[Tracks]) -> Iterator[Event]:
        """Yield the speech intervals, except where a face in `company` matches the voice better."""
        if np.isnan(stretch.curve("loudness")).all():
            return self._find_silent_speech(stretch)
        return iter(self.find_speech([stretch], [[stretch], *([item] for item in company)])[0])

    def find_speech(
        self, recordings: Sequence[Tracks], people: Sequence[Sequence[Tracks]]
    ) -> list[list[Event]]:
        """Return the events of each of `people`, who are given as their tracklets.

        `recordings` have the audio. They and the tracklets share one clock.
        """
        soundtrack = Soundtrack.from_tracks(recordings)
        if soundtrack is None or not people:
            return [
                [event for tracklet in tracklets for event in self._find_silent_speech(tracklet)]
                for tracklets in people
            ]
        time, envelope = soundtrack.time, compute_envelope(soundtrack.loudness)
        has_voice = self.detect_voice(soundtrack)
        limits = self.least_lip_movement, self.least_match
        lips = [LipCue.from_tracklets(item, time, envelope, has_voice, *limits) for item in people]
        events = []
        for tracklets, cue, log_odds, uses_lips_alone in zip(
            people, lips, *attribute_voice(soundtrack, has_voice, lips), strict=True
        ):
            evidence = np.where(log_odds > 0, 1 + log_odds / LOG_ODDS_PER_EVIDENCE, 0)
            for start, stop in find_runs(fill_short_gaps(has_voice, time, 0.1)):
                self._remove_fragments(evidence[start:stop])
            if uses_lips_alone:
                self._remove_mismatches(time, evidence, cue)
            if not soundtrack.has_audio.all():
                for tracklet in tracklets:
                    for lip_time, values in self._iterate_visual_evidence(tracklet):
                        evidence += np.interp(time, lip_time, values, 0, 0) * ~soundtrack.has_audio
            events.append(list(self._build_events(time, evidence)))
        return events

    def is_stirring(self, recent: Tracks) -> bool:
        """Return whether the `mouth_open` curve varies in `recent`."""
        return compute_range(recent.curve("mouth_open")) > 3 * self.least_lip_movement

    def detect_voice(self, soundtrack: Soundtrack) -> np.ndarray:
        """Return the voice activity mask: the loud, voiced intervals that sound like speech."""
        time, loudness, voicing = soundtrack.time, soundtrack.loudness, soundtrack.voicing
        noise = compute_rolling_quantile(time, loudness, 0.05, NOISE_RADIUS_SECONDS)
        peak = compute_rolling_quantile(time, loudness, 0.98, PEAK_RADIUS_SECONDS)
        threshold = np.maximum(noise + self.above_noise_decibels, peak - self.below_peak_decibels)
        is_speech = ~(soundtrack.speech_probability < MIN_SPEECH_PROBABILITY)  # true for NaN
        for start, stop in find_runs(is_speech):
            is_speech[start:stop] = stop - start >= MIN_SPEECH_SECONDS * SAMPLE_RATE
        is_near_speech = smooth_curve(is_speech * 1.0, SPEECH_MARGIN_SECONDS * SAMPLE_RATE / 3) > 0
        is_loud = (loudness > threshold) & is_near_speech & soundtrack.has_audio
        for start, stop in find_runs(voicing > MUSIC_VOICING):
            is_long = stop - start > MAX_PERIODIC_SECONDS * SAMPLE_RATE
            if is_long and np.median(voicing[start:stop]) > MUSIC_MEDIAN_VOICING:
                is_loud[start:stop] = False
        is_voiced = is_loud & (voicing > MIN_VOICING)
        has_voice = np.zeros(len(time), bool)
        for start, stop in find_runs(fill_short_gaps(is_loud, time, 0.1)):
            has_voice[start:stop] = is_voiced[start:stop].sum() >= MIN_VOICED_SECONDS * SAMPLE_RATE
        is_clear = is_speech & (soundtrack.speech_probability > CLEAR_SPEECH_PROBABILITY)
        return has_voice | (is_clear & (loudness > peak - self.below_peak_decibels))

    def _remove_fragments(self, evidence: np.ndarray) -> None:
        """Zero `evidence`, of one continuous sound, if it covers only a brief minority of it."""
        if np.count_nonzero(evidence) < min(self.shortest_seconds * SAMPLE_RATE, len(evidence) / 2):
            evidence[:] = 0

    def _remove_mismatches(self, time: np.ndarray, evidence: np.ndarray, lips: LipCue) -> None:
        """Zero `evidence` in the utterances that exceed `MAX_CORRELATION_DEFICIT`."""
        if not (is_compared := (evidence > 0) & lips.is_visible).any():
            return
        threshold = np.quantile(lips.correlation[is_compared], 0.75) - MAX_CORRELATION_DEFICIT
        for rows in self._group_utterances(time, evidence):
            correlations = lips.correlation[rows][lips.is_visible[rows]]
            if len(correlations) and correlations.mean() <= threshold:
                evidence[rows] = 0

    def _find_silent_speech(self, tracklet: Tracks) -> Iterator[Event]:
        for time, evidence in self._iterate_visual_evidence(tracklet):
            yield from self._build_events(time, evidence)

    def _iterate_visual_evidence(self, tracklet: Tracks) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        for time, lips in iterate_lip_intervals(tracklet):
            yield time, self._compute_visual_evidence(time, lips, tracklet)

    def _compute_visual_evidence(
        self, time: np.ndarray, lips: np.ndarray, tracklet: Tracks
    ) -> np.ndarray:
        """Return the lips' RMS over its threshold in runs of fast oscillation, and 0 elsewhere."""
        extrema = np.array(find_extrema(lips, 2 * self.least_silent_lip_movement))
        head_speed = _compute_head_speed(tracklet, time)
        rms = compute_local_rms(lips) / np.hypot(1, head_speed / NOISY_HEAD_SPEED)
        mouth = np.interp(time, tracklet.time, get_visible_curve(tracklet, "mouth_open"))
        evidence = np.zeros(len(time))
        for first, last in find_runs(np.diff(time[extrema]) < MAX_STROKE_SECONDS):
            if last - first + 1 < MIN_EXTREMA:
                continue
            rows = slice(extrema[first + 1], extrema[last - 1] + 1)  # outer ones: filter ringing
            is_long = np.ptp(time[rows]) >= MIN_SILENT_SECONDS
            if is_long and compute_range(mouth[rows]) >= self.least_silent_opening:
                evidence[rows] = rms[rows] / self.least_silent_lip_movement
        return evidence

    def _group_utterances(self, time: np.ndarray, evidence: np.ndarray) -> list[slice]:
        """Return the runs of `evidence` above `ONSET_EVIDENCE`, joined across short pauses."""
        is_speaking = fill_short_gaps(evidence > ONSET_EVIDENCE, time, self.longest_pause_seconds)
        is_speaking[:-1] &= np.diff(time) < self.longest_pause_seconds + 2 / SAMPLE_RATE
        return [slice(*run) for run in find_runs(is_speaking)]

    def _build_events(self, time: np.ndarray, evidence: np.ndarray) -> Iterator[Event]:
        for rows in self._group_utterances(time, evidence):
            duration, values = float(np.ptp(time[rows])), evidence[rows]
            if duration >= self.shortest_seconds:
                score = convert_evidence_to_score(float(np.quantile(values[values > 0], 0.75)))
                yield Event(float(time[rows.start]), duration, "speaking", 0, score)


def _compute_head_speed(tracklet: Tracks, time: np.ndarray) -> np.ndarray:
    """Return the smoothed angular speed in degrees per second. `time` is at `SAMPLE_RATE`."""
    steps = np.nan_to_num(np.linalg.norm(compute_local_rotation_steps(tracklet.pose), axis=1))
    path_length = np.interp(time, tracklet.time, steps.cumsum())
    return smooth_curve(np.gradient(path_length) * SAMPLE_RATE, RMS_SECONDS * SAMPLE_RATE)
