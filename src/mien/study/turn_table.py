"""A study's table of conversational turns."""

from typing import TYPE_CHECKING

from mien.core.errors import warn
from mien.core.settings import PathLike
from mien.statistics.turns import Turn, find_turns
from mien.study.recordings import find_comparable_recordings
from mien.study.sessions import group_sessions, label_people

if TYPE_CHECKING:
    import pandas as pd

TURN_COLUMNS = "session", "person", "onset", "duration", "turn_type", "previous_person", "gap"


def turns(results: PathLike, *, recordings: PathLike | None = None) -> pd.DataFrame:
    """Compute the table of `mien turns` from the corrected `speaking` events.

    Parameters
    ----------
    results
        A result directory, or a directory of them.
    recordings
        A sheet of clock offsets and sessions. Recordings of one session are combined.

    Returns
    -------
    pandas.DataFrame
        One row per turn or backchannel. `gap` is the time in seconds from the end of the turn of
        `previous_person` to `onset`, and is negative for an overlap.
    """
    import pandas as pd

    rows = []
    for name, session in group_sessions(find_comparable_recordings(results, recordings)).items():
        analyses = [recording.load() for recording in session]
        utterances = [
            Turn(event.onset, event.end, person)
            for person, views in label_people(session, analyses).items()
            for index, face_id in views
            for event in analyses[index].events.of_kind("speaking").of_face(face_id).kept
        ]
        if not utterances:
            warn(name, "has no turns, because it has no speaking events")
        for turn in find_turns(utterances):
            timing = turn.onset, turn.end - turn.onset
            rows.append(
                (name, turn.person, *timing, turn.turn_type, turn.previous_person, turn.gap)
            )
    return pd.DataFrame(rows, columns=TURN_COLUMNS).round(4)
