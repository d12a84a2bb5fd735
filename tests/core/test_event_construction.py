"""`build_event` is equivalent to the constructor of `Event`."""

import pickle
from dataclasses import FrozenInstanceError

import pytest

from mien.core.events import Event, build_event


def test_built_event_is_a_frozen_event():
    event = build_event(1.0, 0.5, "nod", 0, 0.9, direction="up", event_id="a")
    assert repr(event) == repr(Event(1.0, 0.5, "nod", 0, 0.9, direction="up", event_id="a"))
    assert type(event) is Event and pickle.loads(pickle.dumps(event)) == event
    with pytest.raises(FrozenInstanceError):
        event.onset = 2.0
