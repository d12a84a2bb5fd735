"""The annotation log: immutable records, which form a directed acyclic graph.

A record's `parents` are the heads of the log that its writer saw. Logs merge by set union, and
every replica orders the union identically. Undo, redo and restore are records too: they disable or
enable earlier ones. The fields of these structs are the keys in `annotations/*.jsonl`.
"""

import hashlib
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import msgspec
from msgspec import Struct, structs

FORMAT_VERSION = 1
TRACKS_KEY_LENGTH = 12  # an analysis key starts with a digest of the tracks, of this length
MIN_TIME_STEP = 0.001  # seconds by which a record follows its parents, whatever the clocks say

type RecordKind = Literal["edit", "undo", "redo", "import", "restore", "placeholder"]


class Anchor(Struct, frozen=True, array_like=True):
    """A face in one frame. It identifies a person under any analysis of the recording."""

    time: float
    face_id: int  # as tracked, before identity edits; used if the tracks are the same
    box: tuple[float, float, float] | None  # the center x and y and the size, in pixels


class StoredEvent(Struct, frozen=True, omit_defaults=True):
    """An event, with an anchor in place of its face id."""

    id: str
    anchor: Anchor
    columns: dict[str, float | str]  # of `events.tsv`, without the empty ones
    notes: tuple[tuple[str, str], ...] = ()


class _Operation(Struct, frozen=True, omit_defaults=True, tag_field="operation"):
    """The base class of operations. A `coder` of None is the main coding."""


class StartCoding(_Operation, frozen=True, tag="start"):
    """Start a coding from the detections, or from no events."""

    coder: str | None
    is_blank: bool


class SetEvent(_Operation, frozen=True, tag="event"):
    """Change the fields in which `after` differs from `before`. None adds or deletes the event."""

    coder: str | None
    before: StoredEvent | None
    after: StoredEvent | None


class ConfirmEvents(_Operation, frozen=True, tag="confirm"):
    """Keep the unreviewed `events` of newly checked intervals, whatever a later detector finds."""

    coder: str | None
    events: list[StoredEvent]


class SetChecked(_Operation, frozen=True, tag="check"):
    """Mark an interval as checked or unchecked, for one face or, with None, for all."""

    coder: str | None
    start: float
    end: float
    face: list[Anchor] | None
    is_checked: bool


class NameFace(_Operation, frozen=True, tag="name"):
    """Set or remove a face's name."""

    face: list[Anchor]
    name: str | None


class MergeFaces(_Operation, frozen=True, tag="merge"):
    """Merge `face` into `target`."""

    face: list[Anchor]
    target: list[Anchor]


class SplitFace(_Operation, frozen=True, tag="split"):
    """Assign `face` to a new person from `start` (s) on."""

    face: list[Anchor]
    start: float


class DiscardFace(_Operation, frozen=True, tag="discard"):
    """Remove a face and its events."""

    face: list[Anchor]


type IdentityOperation = NameFace | MergeFaces | SplitFace | DiscardFace
type Operation = StartCoding | SetEvent | ConfirmEvents | SetChecked | IdentityOperation


class ViewSource(Struct, frozen=True):
    """An edited view: its file name, the revision that it was written from, and its digest."""

    name: str
    revision: str
    digest: str
    replica: str = ""  # a digest of the machine and the directory in which it was imported


class Record(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One atomic change. `AnnotationLog.extend` fills `id`, `time` and `parents`."""

    format_version: int = 0
    id: str = ""
    time: float = 0.0  # Unix time
    parents: list[str] = []
    kind: RecordKind
    analysis: str = ""  # the key of the detections that its writer saw
    input_digest: str | None = None
    coder: str | None = None  # whose undo stack it belongs to
    origin: str = "review"  # or the file that it came from
    operations: list[Operation] = []
    disabled: list[str] = []  # record ids
    enabled: list[str] = []
    request_ids: list[str] = []  # of the page's requests, which may be resent
    sources: list[ViewSource] = []

    def belongs_to(self, coder: str | None) -> bool:
        """Return whether the record is on the stacks of `coder`, whose case is ignored."""
        return (self.coder or "").casefold() == (coder or "").casefold()


@dataclass(frozen=True)
class AnnotationLog:
    """A set of records by id, in the order in which they apply."""

    records: dict[str, Record] = field(default_factory=dict)

    def merge(self, records: Iterable[Record]) -> AnnotationLog:
        """Return the union with `records`. A record replaces a placeholder with its id."""

        def get_rank(record: Record) -> tuple[bool, float, str]:
            return record.kind == "placeholder", record.time, record.id

        merged: dict[str, Record] = {}
        for record in sorted([*self.records.values(), *records], key=get_rank):
            merged.setdefault(record.id, record)
        return AnnotationLog(merged)

    def extend(self, record: Record, parents: Iterable[str] | None = None) -> AnnotationLog:
        """Return the log with `record` last. `parents` defaults to `heads`.

        The id is a digest of the content, so two replicas that import one file agree on it.
        """
        parent_ids = self.heads if parents is None else sorted(parents)
        content = structs.replace(record, format_version=FORMAT_VERSION, parents=parent_ids, time=0)
        record_id = hashlib.sha256(msgspec.json.encode(content)).hexdigest()[:12]
        latest_time = max((item.time for item in self.records.values()), default=0)
        record_time = round(max(record.time or time.time(), latest_time + MIN_TIME_STEP), 4)
        record = structs.replace(content, id=record_id, time=record_time)
        return AnnotationLog(self.records | {record_id: self.records.get(record_id, record)})

    @cached_property
    def heads(self) -> list[str]:
        """The ids of the records that are no other's parent."""
        return sorted(self.records.keys() - self._parent_ids)

    @cached_property
    def _parent_ids(self) -> set[str]:
        return {parent for record in self.records.values() for parent in record.parents}

    def find_missing(self, heads: Iterable[str] = ()) -> set[str]:
        """Return the ids among `heads` and all parents that are not in the log."""
        return {*heads, *self._parent_ids} - self.records.keys()

    def select_ancestors(self, heads: Iterable[str]) -> AnnotationLog:
        """Return the log as it was when it had these `heads`."""
        selected, stack = set(), [*heads]
        while stack:
            if (record_id := stack.pop()) not in selected and record_id in self.records:
                selected.add(record_id)
                stack += self.records[record_id].parents
        return AnnotationLog({key: item for key, item in self.records.items() if key in selected})

    def list_active(self) -> list[Record]:
        """Return the records that have operations and are not disabled."""
        disabled: set[str] = set()
        for record in self.records.values():
            disabled.difference_update(record.enabled)
            disabled.update(record.disabled)
        return [
            item for key, item in self.records.items() if item.operations and key not in disabled
        ]

    def get_stacks(self, coder: str | None) -> tuple[list[str], list[str]]:
        """Return the record ids that `coder` can undo, and redo. The next is last in each."""
        undo_ids, redo_ids = dict[str, None](), dict[str, None]()
        for record in self.records.values():
            if record.kind == "restore":
                undo_ids, redo_ids = {}, {}
            elif not record.belongs_to(coder):
                continue
            elif record.kind == "edit":
                undo_ids[record.id], redo_ids = None, {}
            elif record.kind in ("undo", "redo"):
                source, target = (undo_ids, redo_ids)[:: 1 if record.kind == "undo" else -1]
                for record_id in [*record.disabled, *record.enabled]:
                    source.pop(record_id, None)
                    target[record_id] = None
        return [*undo_ids], [*redo_ids]

    def find_request(self, request_id: str) -> Record | None:
        """Return the record of a page's request, if it is in the log."""
        records = reversed(self.records.values())
        return next((record for record in records if request_id in record.request_ids), None)

    def make_restore_record(self, heads: Iterable[str], **fields: Any) -> Record:
        """Return a record that makes exactly those records active that were at `heads`."""
        current, target = (
            {record.id for record in log.list_active()}
            for log in (self, self.select_ancestors(heads))
        )
        disabled, enabled = sorted(current - target), sorted(target - current)
        return Record(kind="restore", disabled=disabled, enabled=enabled, **fields)


def format_revision(analysis_key: str, heads: Iterable[str]) -> str:
    """Return the name of a view's state. The letters keep a spreadsheet from reading a number."""
    return "_".join([f"r{analysis_key}", *heads]) + "z"


def parse_revision(revision: str) -> tuple[str, list[str]]:
    """Return the analysis key and the heads in a result of `format_revision`."""
    analysis_key, *heads = revision.removeprefix("r").removesuffix("z").split("_")
    return analysis_key, heads
