"""Event detection from tracks. The same detectors apply to every input type."""

from mien.core.events import EVENT_TYPES, Event, Events
from mien.events.detection import find_events
from mien.events.expressions import BrowDetector, SmileDetector
from mien.events.eyes import EyeDetector
from mien.events.frowns import FrownDetector
from mien.events.head_gestures import HeadDetector, TiltDetector
from mien.events.looks import LookAtDetector, LookAwayDetector
from mien.events.speech import SpeechDetector

__all__ = [
    "EVENT_TYPES",
    "BrowDetector",
    "Event",
    "Events",
    "EyeDetector",
    "FrownDetector",
    "HeadDetector",
    "LookAtDetector",
    "LookAwayDetector",
    "SmileDetector",
    "SpeechDetector",
    "TiltDetector",
    "find_events",
]
