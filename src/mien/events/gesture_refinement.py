"""Second stage of head gesture detection: corrections for real video.

The movement network is trained on simulation. It misses single nods whose rebound is incomplete,
and it does not know that tracking noise grows towards a profile. This stage adds a nod candidate
for each downward stroke, and rescores nods and shakes with one logistic regression, which
`training/gestures/refinement.py` fits.
"""

from collections.abc import Iterator, Mapping
from functools import cache
from itertools import pairwise
from math import log

import numpy as np

from mien import models
from mien.core.numerics import sigmoid
from mien.events.curves import find_extrema, smooth_curve
from mien.events.gesture_candidates import (
    SMALL_DEGREES,
    Candidate,
    ScoredCandidate,
    load_bundled_scorer,
    select_network_candidates,
)
from mien.events.head_motion import PITCH, YAW, Motion, measure_gesture
from mien.events.movement_network import CLASSES, SAMPLE_RATE

# A candidate has the features with its prefix. All others are 0.
FEATURES = (
    "shake_log_odds",  # of the first stage
    "shake_profile_size_change",  # as `stroke_profile`, times the change in face size
    "nod_constant",
    "nod_log_odds",
    "nod_quickness",  # log(peak speed / amplitude)
    "nod_single_at_start",  # one cycle, within `CONTEXT_SAMPLES` of the start of the motion
    "nod_single_face_change",  # one small cycle, during eyelid or lip movement
    "nod_nearby_shake",  # the network's peak shake probability nearby
    "stroke_constant",
    "stroke_speed",  # log of the peak speed
    "stroke_lift",  # log of the upward movement just before
    "stroke_rebound",  # log of the upward movement just after
    "stroke_return",  # log of the fraction of the stroke that only undoes an earlier lift
    "stroke_up_nod",  # the network's log odds
    "stroke_nearby_shake",
    "stroke_profile",  # from 0 to 1 over `PROFILE_DEGREES`
    "stroke_missing_context",  # the unobserved fraction of `CONTEXT_SAMPLES`, before plus after
)
REFINED_TYPES = "nod", "shake"
PROFILE_DEGREES = 25.0, 45.0
SIZE_CHANGE_RANGE = 0.08, 0.15  # relative range of the face size: from normal to a tracking error
SMOOTHING_SAMPLES = 0.8
QUICKNESS_OFFSET_DEGREES = 1.0  # added to the amplitude, so that tracking jitter is not quick
MIN_REVERSAL_DEGREES, MIN_STROKE_DEGREES = 0.8, 2.0
STROKE_EDGE_FRACTION = 0.2  # of the peak speed
# A stroke needs this much lift or rebound within `RECOVERY_SAMPLES`, or it is a look downwards.
MIN_RECOVERY_DEGREES, MIN_RECOVERY_FRACTION = 0.5, 0.05
IMMEDIATE_SAMPLES, RECOVERY_SAMPLES, CONTEXT_SAMPLES, EARLIER_LIFT_SAMPLES = 5, 10, 25, 40
NEARBY_SAMPLES = 50, 12  # before and after; the short lookahead keeps the live latency low
MAX_SHAKE_OVERLAP = 0.4  # of a stroke; with more, it is the pitch component of a reported shake
MAX_YAW_PER_STROKE_DEGREE, MAX_STROKE_YAW_DEGREES, MAX_STROKE_SHIFT_SIZES = 2.5, 30.0, 0.55
MIN_STROKE_SCORE = 0.1
MAX_STROKE_GAP_SAMPLES = 2  # reported strokes this close together form one nod
# The ends of an uncertain nod are below the noise. Its margin falls to 0 over `MARGIN_SCORES`.
MAX_MARGIN_SAMPLES, MARGIN_SCORES = 5, (0.4, 0.85)
BRIEF_NOD_SAMPLES = 8  # a nod this short has sharp ends, and gets no margin


@cache
def load_bundled_coefficients() -> np.ndarray:
    """Return the bundled (FEATURES,) coefficients."""
    arrays = models.load_arrays("gesture_refinement")
    return np.array([arrays[name] for name in FEATURES])


def refine_candidates(motion: Motion, coefficients: np.ndarray) -> list[ScoredCandidate]:
    """Return the final, non-overlapping candidates of `motion`."""
    scorer = load_bundled_scorer()
    scored = [
        pair
        for pair in select_network_candidates(motion)
        if pair[0].event_type not in REFINED_TYPES
    ]
    scored += [_score_candidate(item, coefficients) for item in describe_network_candidates(motion)]
    masks = {event_type: np.zeros(len(motion.time), bool) for event_type in REFINED_TYPES}
    for candidate, score in scored:
        if candidate.event_type in masks and scorer.is_reported(candidate, score):
            masks[candidate.event_type][candidate.start : candidate.stop] = True
    strokes = [
        _score_candidate(stroke, coefficients)
        for stroke in find_stroke_candidates(motion)
        if not masks["nod"][stroke.start : stroke.stop].any()
        and masks["shake"][stroke.start : stroke.stop].mean() <= MAX_SHAKE_OVERLAP
    ]
    scored += _merge_strokes([pair for pair in strokes if scorer.is_reported(*pair)])
    scored += [
        pair for pair in strokes if pair[1] >= MIN_STROKE_SCORE and not scorer.is_reported(*pair)
    ]
    return scorer.suppress_overlaps(_add_margin(*pair, len(motion.time)) for pair in scored)


def describe_network_candidates(motion: Motion) -> Iterator[Candidate]:
    """Yield the first stage's nods and shakes, with the `FEATURES` of this stage."""
    for candidate, score in select_network_candidates(motion):
        log_odds = log((score + 1e-9) / (1 - score + 1e-9))
        if candidate.event_type == "shake":
            features = {"shake_log_odds": log_odds} | _describe_shake(motion, candidate)
        elif candidate.event_type == "nod":
            features = {"nod_log_odds": log_odds} | _describe_nod(motion, candidate)
        else:
            continue
        yield candidate._replace(features=_build_feature_vector(features))


def _describe_shake(motion: Motion, candidate: Candidate) -> dict[str, float]:
    """Describe a shake. Tracking errors on a turned face change its size; a rotation does not."""
    start, stop = candidate.start, candidate.stop
    size = np.interp(motion.time[start:stop], motion.frames.time, motion.frames.place[:, 2])
    size_change = np.nan_to_num(np.ptp(size) / (size.mean() + 1e-9))
    error = float(np.interp(size_change, SIZE_CHANGE_RANGE, (0, 1)))
    return {"shake_profile_size_change": _compute_profile_weight(motion, start, stop) * error}


def _describe_nod(motion: Motion, candidate: Candidate) -> dict[str, float]:
    start, stop = candidate.start, candidate.stop
    pitch = smooth_curve(motion.angles[start:stop, PITCH], SMOOTHING_SAMPLES)
    degrees, speed = np.ptp(pitch), np.gradient(pitch).max() * SAMPLE_RATE
    is_single = measure_gesture(candidate.to_event(motion, 0), motion).cycles <= 1
    face_change = np.ptp(motion.face_curves[start:stop], axis=0).clip(0, 1).sum()
    return {
        "nod_constant": 1,
        "nod_quickness": log(max(speed, 1) / (degrees + QUICKNESS_OFFSET_DEGREES)),
        "nod_single_at_start": is_single * max(1 - start / CONTEXT_SAMPLES, 0),
        "nod_single_face_change": is_single * max(1 - degrees / SMALL_DEGREES, 0) * face_change,
        "nod_nearby_shake": _compute_nearby_shake(motion, start, stop),
    }


def find_stroke_candidates(motion: Motion) -> Iterator[Candidate]:
    """Yield a nod candidate for each downward stroke that has a lift before or a rebound after."""
    pitch = smooth_curve(motion.angles[:, PITCH], SMOOTHING_SAMPLES)
    speed = np.gradient(pitch) * SAMPLE_RATE
    for first, last in pairwise(find_extrema(pitch, MIN_REVERSAL_DEGREES)):
        if pitch[last] - pitch[first] < MIN_STROKE_DEGREES:
            continue
        peak = first + int(speed[first : last + 1].argmax())
        slow = first + np.flatnonzero(speed[first : last + 1] < STROKE_EDGE_FRACTION * speed[peak])
        top = int(slow[slow < peak].max(initial=first))
        bottom = int(slow[slow > peak].min(initial=last))
        if candidate := _build_stroke_candidate(motion, pitch, top, bottom, speed[peak]):
            yield candidate


def _build_stroke_candidate(
    motion: Motion, pitch: np.ndarray, top: int, bottom: int, speed: float
) -> Candidate | None:
    """Describe the stroke from sample `top` to `bottom`, or return None if it cannot be a nod."""
    degrees = pitch[bottom] - pitch[top]
    # Upward movement in degrees, by the number of samples before `top` and after `bottom`.
    lift = pitch[top::-1][: EARLIER_LIFT_SAMPLES + 1] - pitch[top]
    rebound = pitch[bottom] - pitch[bottom : bottom + RECOVERY_SAMPLES + 1]
    lift_samples, rebound_samples = (
        int(lift[: RECOVERY_SAMPLES + 1].argmax()),
        int(rebound.argmax()),
    )
    lift_degrees, rebound_degrees = lift[lift_samples], rebound[rebound_samples]
    min_recovery = max(MIN_RECOVERY_DEGREES, MIN_RECOVERY_FRACTION * degrees)
    if degrees < MIN_STROKE_DEGREES or max(lift_degrees, rebound_degrees) < min_recovery:
        return None
    # The event includes a large lift or rebound.
    start = top - lift_samples if lift_degrees > max(rebound_degrees, 0.3 * degrees) else top
    end = bottom + rebound_samples if rebound_degrees > 0.2 * degrees else bottom
    start, stop = max(start - 1, 0), min(end + 2, len(pitch))
    if _is_lateral_movement(motion, start, stop, degrees):
        return None
    up_nod = motion.prediction.probabilities[start:stop, CLASSES.index("up_nod")].mean()
    context_samples = min(top, CONTEXT_SAMPLES) + min(len(pitch) - 1 - bottom, CONTEXT_SAMPLES)
    features = {
        "stroke_constant": 1,
        "stroke_speed": log(max(speed, 1)),
        "stroke_lift": log(lift[: IMMEDIATE_SAMPLES + 1].max() + 0.5),
        "stroke_rebound": log(rebound[: IMMEDIATE_SAMPLES + 1].max() + 0.5),
        "stroke_return": float(np.clip(log((lift.max() + 1) / (degrees + 1)), -3, 0)),
        "stroke_up_nod": log((up_nod + 0.02) / (1.02 - up_nod)),
        "stroke_nearby_shake": _compute_nearby_shake(motion, start, stop),
        "stroke_profile": _compute_profile_weight(motion, start, stop),
        "stroke_missing_context": 2 - context_samples / CONTEXT_SAMPLES,
    }
    return Candidate("nod", start, stop, _build_feature_vector(features))


def _is_lateral_movement(motion: Motion, start: int, stop: int, degrees: float) -> bool:
    """Return whether the head moves sideways so far that a stroke of `degrees` is a side effect."""
    first, last = np.searchsorted(motion.frames.time, motion.time[[start, stop - 1]])
    x, _, size = motion.frames.place[first : last + 1].T
    is_shift = len(x) > 0 and np.ptp(x) > MAX_STROKE_SHIFT_SIZES * size.mean()
    max_yaw = min(MAX_YAW_PER_STROKE_DEGREE * degrees, MAX_STROKE_YAW_DEGREES)
    return bool(is_shift or np.ptp(motion.angles[start:stop, YAW]) > max_yaw)


def _compute_profile_weight(motion: Motion, start: int, stop: int) -> float:
    return float(np.interp(motion.view_degrees[start:stop].mean(), PROFILE_DEGREES, (0, 1)))


def _compute_nearby_shake(motion: Motion, start: int, stop: int) -> float:
    rows = slice(max(start - NEARBY_SAMPLES[0], 0), stop + NEARBY_SAMPLES[1])
    return float(motion.prediction.probabilities[rows, CLASSES.index("shake")].max())


def _build_feature_vector(features: Mapping[str, float]) -> np.ndarray:
    return np.array([features.get(name, 0) for name in FEATURES], float)


def _score_candidate(candidate: Candidate, coefficients: np.ndarray) -> ScoredCandidate:
    return candidate, float(sigmoid(coefficients @ candidate.features))


def _merge_strokes(strokes: list[ScoredCandidate]) -> list[ScoredCandidate]:
    """Merge consecutive `strokes` into one nod, with their highest score."""
    merged: list[ScoredCandidate] = []
    for stroke, score in strokes:
        if merged and stroke.start < merged[-1][0].stop + MAX_STROKE_GAP_SAMPLES:
            previous, previous_score = merged.pop()
            stroke, score = previous._replace(stop=stroke.stop), max(score, previous_score)
        merged.append((stroke, score))
    return merged


def _add_margin(candidate: Candidate, score: float, sample_count: int) -> ScoredCandidate:
    if candidate.event_type != "nod":
        return candidate, score
    margin = round(np.interp(score, MARGIN_SCORES, (MAX_MARGIN_SAMPLES, 0)))
    margin = min(margin, max(candidate.stop - candidate.start - BRIEF_NOD_SAMPLES, 0) // 3)
    start, stop = max(candidate.start - margin, 0), min(candidate.stop + margin, sample_count)
    return candidate._replace(start=start, stop=stop), score
