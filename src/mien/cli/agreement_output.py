"""Print the result of `mien compare`, as text or JSON."""

import json
from math import isnan
from typing import TYPE_CHECKING

from mien.cli.common import escape_text

if TYPE_CHECKING:
    import pandas as pd

    from mien.evaluation.agreement import Agreement, Score

MAX_LISTED_LABELS, MAX_LISTED_PEOPLE = 12, 8
_INTERVAL_COLUMNS = {
    "f1_95%": ("f1_low", "f1_high"),
    "kappa_95%": ("kappa_low", "kappa_high"),
    "icc_95%": ("icc_low", "icc_high"),
    "limits_of_agreement": ("loa_low", "loa_high"),
}


def print_agreement_json(result: Agreement) -> None:
    """Print `result` as one JSON object, with null for undefined values."""

    def convert_value(value: object) -> object:
        if not isinstance(value, float):
            return value
        return None if isnan(value) else round(value, 4)

    def convert_scores(scores: list[Score]) -> list[dict[str, object]]:
        rows = (score.to_dict() for score in scores)
        return [{name: convert_value(value) for name, value in row.items()} for row in rows]

    record = {
        "scores": convert_scores(result.scores),
        "people": {name: convert_scores(rows) for name, rows in result.scores_by_person.items()},
        "confusion": result.confusion.to_dict("index"),
        "resampled": dict(zip(("count", "unit"), result.resampled, strict=True)),
        "sides": result.sides,
        "span": result.span,
        "seconds": convert_value(result.seconds),
        "training_seconds": convert_value(result.training_seconds),
        "unobserved": result.unobserved_count,
        "ignored": result.ignored,
    }
    for key, by_input in (("missed", result.missed_by_input), ("extra", result.extra_by_input)):
        record[key] = [
            event.record() | ({"input": name} if name else {})
            for name, events in by_input.items()
            for event in sorted(events, key=lambda event: event.onset)
        ]
    print(json.dumps(record, indent=2))


def print_agreement(result: Agreement) -> None:
    """Print the pooled scores, their intervals, each person's scores and the confusion matrix."""
    table, person_count = result.table, len(result.scores_by_person)
    if person_count > 1:
        print(f"Pooled over {person_count} people in {len(result.missed_by_input)} recordings:")
    _print_table(table.loc[:, :"kappa"])
    unit_count, unit_name = result.resampled
    if unit_count > 1:
        print(f"\nBootstrap intervals over {unit_count} {unit_name}, and rates per minute:")
        _print_table(_format_intervals(table))
    if 1 < person_count <= MAX_LISTED_PEOPLE:
        print("\nBy person:")
        _print_table(result.by_person.loc[:, :"kappa"])
    elif person_count > 1:
        print("\nEach person's scores are in the output of -o FILE and --json.")
    if len(table) > 1:
        print("\nEvents by coded type (rows) and found type (columns):")
        _print_table(result.confusion.rename(columns=escape_text).rename_axis(columns=None))
    print("", *map(escape_text, _list_notes(result)), sep="\n")


def _format_intervals(table: pd.DataFrame) -> pd.DataFrame:
    for name, columns in _INTERVAL_COLUMNS.items():
        bounds = table[list(columns)].to_numpy()
        table[name] = [
            "n/a" if isnan(low) else f"{low:z.2f} to {high:z.2f}" for low, high in bounds
        ]
    return table[["f1_95%", "kappa_95%", "icc", "icc_95%", "rate_bias", "limits_of_agreement"]]


def _print_table(table: pd.DataFrame) -> None:
    rows = table.rename(index=escape_text).reset_index(allow_duplicates=True)
    print(rows.to_string(index=False, float_format="{:z.3f}".format, na_rep="n/a"))


def _list_notes(result: Agreement) -> list[str]:
    notes, (start, end) = [], result.span
    if result.sides != ("found", "coded"):
        notes.append(f"'found' is {result.sides[0]}, and 'coded' is {result.sides[1]}.")
    extent = f"{result.seconds:.1f} s in view, summed over faces, from {start:.1f} to {end:.1f} s"
    notes.append(f"Compared {extent}. Onset errors are in seconds.")
    if result.unobserved_count:
        notes.append(f"Left out {result.unobserved_count} coded events, with no face tracked.")
    if result.training_seconds:
        duration = f"{result.training_seconds:.1f} s"
        notes.append(f"Taught kinds are not scored in the {duration} that the coder was taught on.")
    if any(score.matched and isnan(score.kappa) for score in result.scores):
        notes.append("Events with no duration or end were treated as points, which have no kappa.")
    if result.ignored:
        counts = [f"{name!r} ({count})" for name, count in result.ignored.items()]
        if len(counts) > MAX_LISTED_LABELS:
            counts[MAX_LISTED_LABELS:] = ["..."]
        advice = "Map one with --label THEIRS=KIND, or score it with --kind."
        notes.append(f"Not scored: {', '.join(counts)}. {advice}")
    return notes
