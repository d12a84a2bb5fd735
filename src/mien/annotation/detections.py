"""One analysis of a recording, as mien found it, and the view of it under identity edits."""

import hashlib
from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mien.annotation.log import TRACKS_KEY_LENGTH
from mien.annotation.operations import get_names, reassign_events, reassign_tracks
from mien.annotation.state import Reassignment
from mien.core.events import Events
from mien.core.tracks import Tracks
from mien.events.detection import add_event_context
from mien.io.event_files import parse_events


class IdentifiedDetections(NamedTuple):
    """Tracks and detected events, with the identity edits applied."""

    tracks: Tracks
    events: Events


class Detections:
    """The unedited `tracks`, and the detected events as `encoded_events`, a table."""

    def __init__(self, tracks: Tracks, encoded_events: bytes, is_stored: bool = True) -> None:
        self.tracks, self.encoded_events = tracks, encoded_events
        self.is_stored = is_stored  # or estimated from the views, as for release 0.1
        self._cache: tuple[object, IdentifiedDetections] | None = None

    @cached_property
    def key(self) -> str:
        """A digest of the tracks, followed by one of the events."""
        digest = hashlib.sha256()
        for column in (self.tracks.time, self.tracks.face_id, self.tracks.place, self.tracks.pose):
            digest.update(np.ascontiguousarray(column).data)
        events_key = hashlib.sha256(self.encoded_events).hexdigest()[:6]
        return digest.hexdigest()[:TRACKS_KEY_LENGTH] + events_key

    @cached_property
    def events(self) -> Events:
        """The events. Each keeps its id in every analysis that finds it in the same tracks."""
        return parse_events(self.encoded_events, id_salt=self.key[:TRACKS_KEY_LENGTH])

    def has_tracks_of(self, analysis_key: str) -> bool:
        """Return whether the analysis with this `key` had the same tracks."""
        return analysis_key[:TRACKS_KEY_LENGTH] == self.key[:TRACKS_KEY_LENGTH]

    def identify(
        self, reassignments: tuple[Reassignment, ...], names: Mapping[int, str]
    ) -> IdentifiedDetections:
        """Apply identity edits. A repeated call returns the same objects."""
        if not reassignments and names == get_names(self.tracks):
            return IdentifiedDetections(self.tracks, self.events)
        cache, cache_key = self._cache, (reassignments, dict(names))
        if not cache or cache[0] != cache_key:
            tracks = reassign_tracks(self.tracks, reassignments, names)
            events = add_event_context(reassign_events(self.events, reassignments), tracks)
            cache = self._cache = cache_key, IdentifiedDetections(tracks, events)
        return cache[1]
