"""Decide whose voice is audible, from the lips, each person's learned voice and the microphones.

Each cue is the log odds, at each sample of a `Soundtrack`, that one person is speaking.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from mien.core.tracks import Tracks
from mien.events.audio_lag import estimate_lead
from mien.events.curves import smooth_curve
from mien.events.soundtrack import PEAK_QUANTILE, Soundtrack
from mien.events.syllables import SAMPLE_RATE, compute_local_rms, iterate_lip_intervals

# Lips and loudness are coactive when both vary at the syllable rate. The lip cue is linear in
# their correlation and in the logarithm of their coactivity.
COACTIVITY_SECONDS, CORRELATION_SECONDS = 0.4, 0.6  # sigmas of the Gaussian windows
COACTIVITY_WEIGHT, CORRELATION_WEIGHT, NEUTRAL_COACTIVITY = 2.5, 2.5, 0.19
# A person's coactivity is rescaled so that its median, where the correlation exceeds
# `CLEAR_CORRELATION`, approaches `CLEAR_COACTIVITY`: halfway after `CALIBRATION_SECONDS`.
CLEAR_CORRELATION, CLEAR_COACTIVITY, CALIBRATION_SECONDS = 0.4, 0.27, 5.0
PRIOR_LOG_ODDS = 2.5  # of a visible face, once it has `MIN_VOICE_SECONDS` of clear speech
STILL_LOG_ODDS, HIDDEN_LOG_ODDS = -3.0, -0.3  # of still or mismatched lips, and of hidden lips

# A voice is a ridge regression from the cepstrum to the lip cue's sign. A block of `FOLD_SECONDS`
# is scored by a model of the other folds, so that an error of the lips cannot confirm itself.
FOLD_COUNT, FOLD_SECONDS, RIDGE_PENALTY = 5, 2.0, 0.05
MIN_VOICE_SECONDS = 3.0  # of the person's clear speech, and of other voices, to learn from
MIN_VOICE_SEPARATION = 0.15  # between the held-out mean scores of the two, whose targets are ±1
VOICE_SECONDS, VOICE_WEIGHT = 0.5, 7.0  # the sigma of its smoothing, and its log odds per unit
# With hidden lips, a voice must also be as close to the person's mean cepstrum as this fraction
# of their clear speech. That excludes a voice which the regression was not trained against.
FAMILIAR_QUANTILE, FAMILIAR_LOG_ODDS = 0.97, 1.0

# The level difference of two channels is lowest, at `CROSSTALK_QUANTILE`, when the first has only
# crosstalk from the second. It has a voice of its own above `CROSSTALK_FRACTION` of the range.
CROSSTALK_QUANTILE, CROSSTALK_FRACTION, MIN_SEPARATION_DECIBELS = 0.05, 0.25, 10.0
LEVEL_SECONDS, MAX_LEVEL_DEFICIT_DECIBELS = 0.1, 20.0  # a sigma; the range below a channel's peak
MIN_CHANNEL_RANGE_DECIBELS = 15.0  # a channel with a smaller range has only noise
MIN_MICROPHONE_SECONDS, MIN_MICROPHONE_AGREEMENT, MICROPHONE_LOG_ODDS = 0.4, 0.7, 4.0


@dataclass(frozen=True, eq=False)
class LipCue:
    """One person's lips against the audio, at each sample."""

    is_visible: np.ndarray
    correlation: np.ndarray
    log_odds: np.ndarray  # 0 where the lips are hidden

    @classmethod
    def from_tracklets(
        cls,
        tracklets: Iterable[Tracks],
        time: np.ndarray,
        envelope: np.ndarray,
        has_voice: np.ndarray,
        min_movement: float,
        min_correlation: float,
    ) -> Self:
        """Compare `tracklets` with `envelope`. Of concurrent ones, the best correlated counts."""
        correlation, coactivity, movement = np.zeros((3, len(time)), np.float32)
        is_visible = np.zeros(len(time), bool)
        for tracklet in tracklets:
            for lip_time, lips in iterate_lip_intervals(tracklet):
                margin = 0.5 / SAMPLE_RATE
                rows = np.arange(*time.searchsorted((lip_time[0] - margin, lip_time[-1] + margin)))
                if not len(rows):
                    continue
                lips = np.interp(time[rows], lip_time, lips)
                values = _compare_lips(lips, envelope[rows], min_movement)
                is_better = ~is_visible[rows] | (values[0] > correlation[rows])
                rows = rows[is_better]
                correlation[rows], coactivity[rows], movement[rows] = values[:, is_better]
                is_visible[rows] = True
        log_coactivity = np.log(coactivity + 1e-3)
        is_moving = movement > min_movement
        if (is_clear := has_voice & is_moving & (correlation > CLEAR_CORRELATION)).any():
            weight = is_clear.sum() / (is_clear.sum() + CALIBRATION_SECONDS * SAMPLE_RATE)
            excess = np.median(log_coactivity[is_clear]) - np.log(CLEAR_COACTIVITY)
            log_coactivity -= weight * excess
        log_odds = COACTIVITY_WEIGHT * (log_coactivity - np.log(NEUTRAL_COACTIVITY))
        log_odds += CORRELATION_WEIGHT * correlation
        is_still = ~is_moving | (correlation <= min_correlation)
        log_odds[is_still] = log_odds[is_still].clip(max=STILL_LOG_ODDS)
        return cls(is_visible, correlation, log_odds * is_visible)


def _compare_lips(lips: np.ndarray, envelope: np.ndarray, min_movement: float) -> np.ndarray:
    """Return the rows correlation (shrunk where `lips` is small), coactivity and lip RMS."""
    sigma = CORRELATION_SECONDS * SAMPLE_RATE
    covariance = smooth_curve(np.roll(lips, estimate_lead(lips, envelope)) * envelope, sigma)
    lip_power = smooth_curve(lips**2, sigma) + min_movement**2
    correlation = covariance / np.sqrt(lip_power * (smooth_curve(envelope**2, sigma) + 1))
    coactivity = smooth_curve(np.sqrt(np.abs(lips * envelope)), COACTIVITY_SECONDS * SAMPLE_RATE)
    return np.array([correlation, coactivity, compute_local_rms(lips)])


def attribute_voice(
    soundtrack: Soundtrack, has_voice: np.ndarray, lips: Sequence[LipCue]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the log odds, with shape (people, samples), and who is attributed by lips alone.

    Of the people without a microphone of their own, at most one has positive log odds at a time.
    """
    log_odds = np.array([cue.log_odds for cue in lips], np.float32)
    is_visible = np.array([cue.is_visible for cue in lips])
    labels = np.tanh((log_odds - _get_rival_maximum(log_odds).clip(0)) / 2) * has_voice
    clear_seconds = labels.clip(0).sum(1, keepdims=True) / SAMPLE_RATE
    log_odds += PRIOR_LOG_ODDS * (clear_seconds / MIN_VOICE_SECONDS).clip(max=1)
    log_odds[~is_visible] = HIDDEN_LOG_ODDS
    uses_lips_alone, has_microphone = np.ones(len(lips), bool), np.zeros(len(lips), bool)
    active_channels = _find_active_channels(soundtrack.channel_levels, has_voice)
    voices = None
    for index, person_labels in enumerate(labels):
        is_active = _select_microphone(active_channels, has_voice, lips[index], person_labels)
        if is_active is not None:
            log_odds[index] = np.where(is_active, 1, -1) * MICROPHONE_LOG_ODDS
            log_odds[index] += lips[index].log_odds.clip(-1, 1)
            has_microphone[index], uses_lips_alone[index] = True, False
        elif soundtrack.cepstrum is not None and _has_enough_samples(person_labels):
            voices = voices or _VoiceModel(soundtrack.cepstrum, has_voice)
            voice_log_odds = voices.discriminate_voice(person_labels)
            uses_lips_alone[index] = voice_log_odds is None
            if voice_log_odds is None:
                log_odds[index, ~is_visible[index]] += FAMILIAR_LOG_ODDS
            else:
                log_odds[index] += voice_log_odds
            is_unknown = ~is_visible[index] & ~voices.find_familiar_samples(person_labels)
            log_odds[index, is_unknown] = STILL_LOG_ODDS
    # A voice alone never outscores visible lips: the two people may be speaking at once.
    is_observed = is_visible | has_microphone[:, None]
    observed_rival = _get_rival_maximum(np.where(is_observed, log_odds, -np.inf))
    is_outscored = log_odds <= np.where(is_observed, observed_rival, _get_rival_maximum(log_odds))
    is_outscored |= ~is_observed & (observed_rival > 0)
    log_odds[(is_outscored & ~has_microphone[:, None]) | ~has_voice] = -np.inf
    return log_odds, uses_lips_alone


def _get_rival_maximum(values: np.ndarray) -> np.ndarray:
    """Return, for each element, the maximum of the other rows in its column."""
    if len(values) == 1:
        return np.full_like(values, -np.inf)
    second, first = np.partition(values, -2, axis=0)[-2:]
    return np.where(values == first, second, first)


def _has_enough_samples(labels: np.ndarray) -> bool:
    return bool(labels.clip(0).sum() >= MIN_VOICE_SECONDS * SAMPLE_RATE)


class _VoiceModel:
    """Scores the voiced samples from `labels`: 1 for a person's voice, -1 for another, or 0."""

    def __init__(self, cepstrum: np.ndarray, has_voice: np.ndarray) -> None:
        features = cepstrum[has_voice].astype(np.float32)
        features = (features - features.mean(0)) / (features.std(0) + 1e-3)
        self._features = np.column_stack([features, np.ones(len(features), np.float32)])
        self._has_voice = has_voice
        self._folds = np.arange(len(features)) // int(FOLD_SECONDS * SAMPLE_RATE) % FOLD_COUNT
        self._coverage = smooth_curve(has_voice.astype(float), VOICE_SECONDS * SAMPLE_RATE) + 0.1

    def discriminate_voice(self, labels: np.ndarray) -> np.ndarray | None:
        """Return the log odds of the person's voice, or None if it cannot be told from others."""
        if not _has_enough_samples(-labels):
            return None
        labels = labels[self._has_voice]
        weights = labels / np.where(labels > 0, labels.clip(0).sum(), -labels.clip(max=0).sum()) / 2
        masks = [self._folds == fold for fold in range(FOLD_COUNT)]
        folds = [(self._features[mask], weights[mask]) for mask in masks]
        hessians = np.array([(rows.T * np.abs(weight)) @ rows for rows, weight in folds])
        gradients = np.array([weight @ rows for rows, weight in folds])
        hessians = hessians.sum(0) - hessians + RIDGE_PENALTY * np.eye(gradients.shape[1])
        scores = np.zeros(len(labels))
        for mask, hessian, gradient in zip(masks, hessians, gradients, strict=True):
            coefficients = np.linalg.solve(hessian, gradients.sum(0) - gradient)
            scores[mask] = self._features[mask] @ coefficients
        if 2 * weights @ scores < MIN_VOICE_SEPARATION:
            return None
        return VOICE_WEIGHT * self._smooth_scores(scores)

    def find_familiar_samples(self, labels: np.ndarray) -> np.ndarray:
        """Return where the cepstrum is within the range of the person's clear speech."""
        weights = labels[self._has_voice].clip(0)
        distances = np.zeros(len(weights))
        for fold in range(FOLD_COUNT):
            is_scored = self._folds == fold
            fold_weights = (weights * ~is_scored + 1e-6).astype(np.float32)
            fold_weights /= fold_weights.sum()
            residuals = self._features - fold_weights @ self._features
            covariance = (residuals.T * fold_weights) @ residuals
            precision = np.linalg.inv(covariance + RIDGE_PENALTY * np.eye(len(covariance)))
            distances[is_scored] = np.vecdot(residuals[is_scored] @ precision, residuals[is_scored])
        distances = self._smooth_scores(distances)
        limit = np.quantile(
            distances, FAMILIAR_QUANTILE, method="inverted_cdf", weights=labels.clip(0)
        )
        return distances <= limit

    def _smooth_scores(self, scores: np.ndarray) -> np.ndarray:
        curve = np.zeros(len(self._has_voice))
        curve[self._has_voice] = scores
        return smooth_curve(curve, VOICE_SECONDS * SAMPLE_RATE) / self._coverage


def _find_active_channels(levels: np.ndarray, has_voice: np.ndarray) -> list[np.ndarray]:
    """Return a mask for each channel: where it has a voice that is not another's crosstalk."""
    if levels.shape[1] < 2 or not has_voice.any():
        return []
    relative_levels = []
    for level in levels.T:
        power = smooth_curve(np.nan_to_num(10 ** (level / 10)), LEVEL_SECONDS * SAMPLE_RATE)
        level = np.where(np.isnan(level), np.nan, 10 * np.log10(power + 1e-12))
        noise, peak = np.nanquantile(level, (0.05, PEAK_QUANTILE))
        if peak - noise >= MIN_CHANNEL_RANGE_DECIBELS:
            relative_levels.append(level - peak)
    channels = []
    for level in relative_levels:
        is_crosstalk = np.zeros(len(level), bool)
        for other_level in relative_levels:
            difference = level - other_level
            is_loud = np.maximum(level, other_level) > -MAX_LEVEL_DEFICIT_DECIBELS
            if not len(samples := difference[has_voice & is_loud]):
                continue
            low, high = np.quantile(samples, (CROSSTALK_QUANTILE, 1 - CROSSTALK_QUANTILE))
            if high - low >= MIN_SEPARATION_DECIBELS:
                is_crosstalk |= difference < low + CROSSTALK_FRACTION * (high - low)
        if is_crosstalk.any():
            channels.append(~is_crosstalk & (level > -MAX_LEVEL_DEFICIT_DECIBELS))
    return channels


def _select_microphone(
    channels: list[np.ndarray], has_voice: np.ndarray, lips: LipCue, labels: np.ndarray
) -> np.ndarray | None:
    """Return where the person's own channel is active, or None if no channel is theirs alone.

    Their lips must move with most of its activity, and it must have most of their clear speech.
    """
    best_activity, best_agreement = None, MIN_MICROPHONE_AGREEMENT
    is_clear = labels > 0
    for is_active in channels:
        is_observed = is_active & has_voice & lips.is_visible
        if min(is_observed.sum(), is_clear.sum()) < MIN_MICROPHONE_SECONDS * SAMPLE_RATE:
            continue
        agreement = min((lips.log_odds[is_observed] > -1).mean(), is_active[is_clear].mean())
        if agreement > best_agreement:
            best_activity, best_agreement = is_active, agreement
    return best_activity
