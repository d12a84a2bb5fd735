"""Group the speech intervals of a conversation into turns and backchannels."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from math import nan

MAX_BACKCHANNEL_SECONDS = 1.0
MAX_PAUSE_SECONDS = 2.0  # within one turn


@dataclass(order=True)
class Turn:
    """An interval of one person's speech, in seconds. A negative `gap` is an overlap."""

    onset: float
    end: float
    person: str
    turn_type: str = "turn"
    previous_person: str | None = None
    gap: float = nan


def find_turns(utterances: Iterable[Turn]) -> list[Turn]:
    """Return the turns and backchannels of `utterances`, in order of onset.

    The current turn is the one that ends last so far. A short utterance by another person is a
    backchannel if the current turn outlasts it, or resumes as the next utterance of a turn.
    """
    merged = _merge_overlaps(utterances)
    turns: list[Turn] = []
    current = None
    for index, utterance in enumerate(merged):
        if current is None:
            current = utterance
        elif _is_continuation(current, utterance):
            current.end = utterance.end
            continue
        elif _is_backchannel(current, merged, index):
            utterance.turn_type, utterance.previous_person = "backchannel", current.person
        else:
            utterance.previous_person, utterance.gap = current.person, utterance.onset - current.end
            current = max(current, utterance, key=lambda turn: turn.end)
        turns.append(utterance)
    return turns


def _merge_overlaps(utterances: Iterable[Turn]) -> list[Turn]:
    """Return sorted copies, with each person's overlaps united, as when two cameras show them."""
    merged: list[Turn] = []
    latest: dict[str, Turn] = {}
    for utterance in sorted(utterances):
        previous = latest.get(utterance.person)
        if previous is not None and utterance.onset <= previous.end:
            previous.end = max(previous.end, utterance.end)
        else:
            latest[utterance.person] = replace(utterance)
            merged.append(latest[utterance.person])
    return merged


def _is_continuation(turn: Turn, utterance: Turn) -> bool:
    return utterance.person == turn.person and utterance.onset - turn.end <= MAX_PAUSE_SECONDS


def _is_short(utterance: Turn) -> bool:
    return round(utterance.end - utterance.onset, 4) <= MAX_BACKCHANNEL_SECONDS


def _is_backchannel(current: Turn, utterances: list[Turn], index: int) -> bool:
    if not _is_short(utterances[index]):
        return False
    if utterances[index].end <= current.end:
        return True
    for later_index in range(index + 1, len(utterances)):
        later = utterances[later_index]
        if _is_continuation(current, later):
            return True
        if not _is_short(later) or later.onset - current.end > MAX_PAUSE_SECONDS:
            break
    return False
