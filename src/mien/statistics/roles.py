"""A person's conversational role at each moment: speaking, listening, silence or unknown."""

import numpy as np

from mien.core.events import Event, Events
from mien.core.tracks import Tracks
from mien.events.audio_lag import remove_audio_lag
from mien.events.curves import fill_short_gaps, find_runs
from mien.events.detection import SpeechIntervals
from mien.events.soundtrack import Soundtrack
from mien.events.speech import SpeechDetector

ROLES = "speaking", "listening", "silence", "unknown"
OWN_VOICE_MARGIN_SECONDS = 0.3  # a voice this close to a person's own speech is assumed theirs


class RoleClassifier:
    """Assigns one of `ROLES` to the times and events of one face.

    Someone else speaks if another face has a `speaking` event, or a voice is audible. Without
    audio, silence is known only while another mouth is visible.
    """

    def __init__(self, events: Events, tracks: Tracks, face_id: int, voice: np.ndarray) -> None:
        """`voice` is the result of `find_voice_intervals` for `tracks`."""
        self._speech = SpeechIntervals(events, tracks, face_id)
        self._time, frame_indices = np.unique(tracks.time, return_inverse=True)
        speech = events.of_kind("speaking").kept
        intervals = np.reshape([(event.onset, event.end) for event in speech], (-1, 2))
        is_own = np.array([event.face_id == face_id for event in speech], bool)
        own_voice = intervals[is_own] + (-OWN_VOICE_MARGIN_SECONDS, OWN_VOICE_MARGIN_SECONDS)
        is_listening = _mask_intervals(voice, self._time) & ~_mask_intervals(own_voice, self._time)
        is_listening |= _mask_intervals(intervals[~is_own], self._time)
        has_other_mouth = (tracks.face_id != face_id) & ~np.isnan(tracks.curve("mouth_open"))
        is_observed = np.bincount(
            frame_indices, has_other_mouth | ~np.isnan(tracks.curve("loudness"))
        )
        self._roles = np.select(
            [is_listening, is_observed > 0], ["listening", "silence"], "unknown"
        )

    def classify_times(self, time: np.ndarray, is_mouth_visible: np.ndarray) -> np.ndarray:
        """Return the role at each element of `time`, which must be frame times."""
        roles = np.where(is_mouth_visible, self._roles[self._time.searchsorted(time)], "unknown")
        return np.where(self._speech.is_speaking_at(time), "speaking", roles)

    def classify_event(self, event: Event) -> str:
        """Return "speaking" if the face speaks for half of `event`, else its most frequent role."""
        if (speaking := self._speech.classify_event(event)) != "no":
            return "speaking" if speaking else "unknown"
        start, stop = self._time.searchsorted((event.onset, event.end))
        if start == stop:  # `event` contains no frame time: use the frame shown at its onset
            return str(self._roles[max(int(self._time.searchsorted(event.onset, "right")) - 1, 0)])
        roles = self._roles[start:stop]
        return max(ROLES[1:], key=lambda role: np.count_nonzero(roles == role))


def find_voice_intervals(tracks: Tracks) -> np.ndarray:
    """Return the (start, end) rows of the intervals with an audible voice, whoever's it is."""
    if (soundtrack := Soundtrack.from_tracks([remove_audio_lag(tracks)])) is None:
        return np.empty((0, 2))
    detector, time = SpeechDetector(), soundtrack.time
    has_voice = fill_short_gaps(
        detector.detect_voice(soundtrack), time, detector.longest_pause_seconds
    )
    runs = np.reshape(
        [(time[start], time[stop - 1]) for start, stop in find_runs(has_voice)], (-1, 2)
    )
    return runs[runs[:, 1] - runs[:, 0] >= detector.shortest_seconds]


def _mask_intervals(intervals: np.ndarray, time: np.ndarray) -> np.ndarray:
    """Return whether each element of `time` lies in any (start, end) row of `intervals`."""
    starts, ends = np.sort(intervals, axis=0).T
    return starts.searchsorted(time, "right") > ends.searchsorted(time, "right")
