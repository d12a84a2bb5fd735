"""Pool short trials by columns of the recordings sheet, such as participant and condition."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from mien.core.errors import MienError
from mien.core.settings import PathLike
from mien.statistics.rates import MEAN_COLUMNS, WEIGHT_COLUMNS
from mien.study.recordings import (
    RECORDING_COLUMNS,
    Recording,
    build_recording_index,
    find_comparable_recordings,
    find_stored_sheet,
    get_text_cells,
    unify_spellings,
)

if TYPE_CHECKING:
    import pandas as pd

Groups = dict[str, dict[str, str]]  # each recording's cells by column, by the recording's name


def find_grouped_recordings(
    results: PathLike, sheet: PathLike | None, by: Sequence[str] | str, reserved: Collection[str]
) -> tuple[list[Recording], Groups]:
    """List the recordings, and read the columns `by` of `sheet`. `reserved` names are refused."""
    if not by:
        return find_comparable_recordings(results, sheet), {}
    from mien.io.table_reader import NoHeaderError, normalize_name, read_table

    if (sheet := sheet or find_stored_sheet(results)) is None:
        raise MienError("--by names columns of the sheet of recordings; give it with --recordings")
    names = [*dict.fromkeys(map(normalize_name, by.split(",") if isinstance(by, str) else by))]
    if conflicts := [name for name in names if name in reserved and name != "session"]:
        raise MienError(
            f"--by {conflicts[0]}: the output has such a column; rename it in the sheet"
        )
    table = read_table(
        Path(sheet),
        lambda header: bool(header & {*RECORDING_COLUMNS}) and header >= {*names},
        lambda name: name in (*RECORDING_COLUMNS, *names),
        f"a column of recordings (input), and {', '.join(names)}",
        as_text=True,
    )
    try:
        recordings = find_comparable_recordings(results, sheet)
    except NoHeaderError:  # the sheet has no names, offsets or sessions
        recordings = find_comparable_recordings(results, None)
    recording_index, groups = build_recording_index(recordings, Path(sheet)), Groups()
    columns = (unify_spellings(get_text_cells(table, [name])) for name in names)
    inputs = get_text_cells(table, RECORDING_COLUMNS)
    for line, text, *cells in zip(table.index, inputs, *columns, strict=True):
        location = f"{sheet}: line {line}"
        if text is None or (index := recording_index.find_index(text, location)) is None:
            continue
        if None in cells:
            raise MienError(f"{location}: has no {names[cells.index(None)]}")
        if recordings[index].name in groups:
            raise MienError(f"{location}: {text!r} already has a row")
        groups[recordings[index].name] = dict(zip(names, cells, strict=True))
    if missing := [recording.name for recording in recordings if recording.name not in groups]:
        raise MienError(f"{sheet}: has no row for {missing[0]}")
    return recordings, groups


def pool_rates(table: pd.DataFrame, groups: Groups) -> pd.DataFrame:
    """Sum the counts and seconds of the rates `table` within `groups`, and weight its means."""
    import pandas as pd

    cells = pd.DataFrame.from_dict(groups, orient="index")
    keys = [*cells, *(name for name in ("person", "window", "role", "trial_type") if name in table)]
    table = table.drop(columns="session", errors="ignore").join(cells, on="input")
    pooled = _sum_rates(table, keys)
    pooled.insert(0, "recordings", table.groupby(keys, sort=False).input.nunique())
    return pooled.drop(columns=list(WEIGHT_COLUMNS)).reset_index()


def pool_views(table: pd.DataFrame) -> pd.DataFrame:
    """Combine the rows of the rates `table` that several cameras have of one `session_person`."""
    keys = ["session_person", "window", "role", "trial_type"]
    repetition = table.groupby(["input", *keys], dropna=False).cumcount()  # of a window's name
    groups = table.groupby([*keys, repetition], dropna=False, sort=False).ngroup()
    if groups.is_unique:
        return table
    table = table.assign(group=groups)
    pooled = table.drop_duplicates("group").set_index("group")
    totals = _sum_rates(table, ["group"])
    pooled[totals.columns] = totals
    pooled["start"], pooled["end"] = (
        table.groupby("group").start.min(),
        table.groupby("group").end.max(),
    )
    return pooled.reset_index(drop=True)


def _sum_rates(table: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    table = table.copy()
    table[list(MEAN_COLUMNS)] *= table[list(WEIGHT_COLUMNS)].to_numpy()
    grouped = table.groupby(keys, sort=False)
    pooled = grouped[["count", "seconds_observed", *MEAN_COLUMNS, *WEIGHT_COLUMNS]].sum(min_count=1)
    pooled[list(MEAN_COLUMNS)] /= pooled[list(WEIGHT_COLUMNS)].to_numpy()
    seconds = pooled.seconds_observed.where(pooled.seconds_observed > 0)
    pooled.insert(2, "per_minute", 60 * pooled["count"].astype(float) / seconds)
    return pooled.round(4)
