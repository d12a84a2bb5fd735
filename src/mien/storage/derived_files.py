"""Write the files that are derived from a result's tracks and events, and refresh stale ones.

The manifest's `stale` lists the groups that are out of date: the files that show the `events`,
those that show the `tracks`, the `links` to the video, and the `overlay`.
"""

import json
from collections import Counter
from collections.abc import Collection
from importlib.util import find_spec
from pathlib import Path

import msgspec

from mien.core.errors import MienError, warn
from mien.core.intervals import Interval
from mien.io.elan import CONFIGURATION_FILE, CURVES_FILE, ElanDocument, write_curves, write_elan
from mien.io.event_files import encode_view, write_sidecar
from mien.io.files import compute_file_digest, require_replaceable
from mien.io.tiers import build_tiers, count_face_annotations, list_face_annotations
from mien.io.track_files import write_tracks_csv
from mien.storage import history
from mien.storage.directory import (
    COMMAND,
    EXPORT_FILES,
    SUMMARY_FILE,
    TRACKS_FILE,
    compute_fingerprint,
    get_table_name,
    list_existing_exports,
    read_summary,
)
from mien.storage.manifest import (
    Manifest,
    Transaction,
    begin_transaction,
    lock_directory,
    make_edited_file_error,
)
from mien.storage.snapshot import Result, Snapshot, read_elan_if_valid
from mien.storage.view_edits import REVISION_PROPERTY
from mien.visualization.report import (
    REPORT_FILE,
    encode_tracks,
    format_copy_comment,
    read_encoded_tracks,
    write_report,
)


def encode_json(content: object) -> bytes:
    """Encode a record as indented JSON. Unlike msgspec, `json` accepts undecodable file names."""
    return json.dumps(content, indent=2, default=msgspec.to_builtins).encode() + b"\n"


def write_tables(snapshot: Snapshot, staging_path: Path) -> None:
    """Write `summary.json`, and the event table of every coding."""
    (staging_path / SUMMARY_FILE).write_bytes(encode_json(snapshot.summary.to_dict()))
    for coder, coding in snapshot.view.review.codings.items():
        path = staging_path / get_table_name(coder)
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(encode_view(coding.events, snapshot.summary.revision or ""))


def write_track_files(result: Result, staging_path: Path, exports: Collection[str]) -> None:
    """Write the files that change only with the tracks or the identities."""
    write_tracks_csv(result.tracks, staging_path / "tracks.csv")
    write_curves(result.tracks, result.source.stem, staging_path)
    if "parquet" in exports:
        from mien.io.exports import write_tracks_parquet

        write_tracks_parquet(result.tracks, staging_path / "tracks.parquet")


def write_event_files(
    result: Result,
    staging_path: Path,
    directory: Path,
    exports: Collection[str],
    reuse_tracks: bool = False,
) -> None:
    """Write the files that show the events, except the ELAN file, with links from `directory`.

    With `reuse_tracks`, the encoded tracks are copied from the report in `directory`.
    """
    tracks, events, summary = result.tracks, result.events, result.summary_record
    all_events, report_path = events + result.rejected, staging_path / REPORT_FILE
    write_sidecar(all_events, staging_path / "events.json", is_view=True)
    cached_lines = read_encoded_tracks(directory / REPORT_FILE, summary) if reuse_tracks else None
    lines = cached_lines or encode_tracks(tracks, summary)
    write_report(lines, all_events, summary, result.video, report_path, directory, result.checked)
    stem = result.source.stem
    paths = {name: staging_path / EXPORT_FILES[name].format(stem=stem) for name in exports}
    if not paths:
        return
    from mien.io.exports import write_boris, write_events_parquet, write_textgrid

    if "textgrid" in paths:
        write_textgrid(_build_tiers(result), float(tracks.time[-1]), paths["textgrid"])
    if "boris" in paths:
        write_boris(events, paths["boris"])
    if "openface" in paths:
        from mien.events.eyes import find_observed_eyes
        from mien.io.openface_export import write_openface

        size = (summary.width, summary.height) if summary.width and summary.height else None
        write_openface(tracks, events, find_observed_eyes(tracks), size, paths["openface"])
    if "parquet" in paths:
        write_events_parquet(events, paths["parquet"])


def write_elan_file(
    result: Result, staging_path: Path, directory: Path, old: ElanDocument | None
) -> None:
    """Write the ELAN file, keeping what a user added to the `old` document."""
    properties = {REVISION_PROPERTY: result.summary_record.revision or ""}
    if digest := result.summary_record.input_digest:
        properties["mien_input"] = digest
    path, video = staging_path / f"{result.source.stem}.eaf", result.video
    if not result.summary_record.is_on_player_clock:
        name = EXPORT_FILES["playable"]
        has_copy = (staging_path / name).exists() or (directory / name).exists()
        video = directory / name if has_copy else None
    write_elan(_build_tiers(result), result.tracks, video, path, directory, properties, old)


def write_videos(result: Result, staging_path: Path, exports: Collection[str]) -> None:
    """Write the overlay and the playable copy, if they are in `exports` and there is a video."""
    video = result.video
    if not video or not {"overlay", "playable"} & {*exports}:
        return
    if not is_video_available(result):
        problem = "is missing, or is no longer the video that was analysed"
        raise MienError(f"{video}: {problem}; give its new path with mien export --source")
    fps = result.summary_record.settings.fps
    if "overlay" in exports:
        from mien.visualization.overlay import write_overlay

        path = staging_path / EXPORT_FILES["overlay"]
        write_overlay(video, result.tracks, result.events, path, fps)
    if "playable" in exports:
        from mien.media.writing import write_playable_copy

        tags = {"comment": format_copy_comment(result.summary_record)}
        write_playable_copy(video, staging_path / EXPORT_FILES["playable"], fps, metadata=tags)


def is_video_available(result: Result) -> bool:
    """Return whether the file at `result.video` is the video that was analysed."""
    digest = result.video and compute_fingerprint(result.video)
    return bool(digest) and digest == result.summary_record.input_digest


def refresh_derived_files(
    snapshot: Snapshot,
    exports: Collection[str],
    overwrite: bool,
    redraw_overlay: bool,
    version: tuple[str, str | None],
) -> tuple[list[Path], list[MienError]]:
    """Rewrite the stale files. Return the backups of edited ones, and an error for each skipped.

    A new revision becomes a version in the history, with the reason and session id in `version`.
    """
    directory, summary = snapshot.directory, snapshot.summary
    stale_groups, deferred_groups = _find_stale_groups(snapshot, exports, redraw_overlay)
    with begin_transaction(directory) as transaction:
        write_tables(snapshot, transaction.path)
        _write_stale_files(snapshot, stale_groups, exports, transaction.path)
        transaction.compute_digests()
        with lock_directory(directory) as manifest:
            manifest.metadata.stale = sorted({*manifest.metadata.stale, *deferred_groups})
            outcome = _commit_files(transaction, manifest, snapshot, stale_groups, overwrite)
            latest = history.read_latest_version(directory)
            is_new = summary.revision != snapshot.stored_summary.revision and snapshot.log.records
            if is_new and not (latest and latest.revision == summary.revision):
                names = map(get_table_name, snapshot.view.review.codings)
                history.create_version(directory, names, version[0], summary, version[1])
            return outcome


def _build_tiers(result: Result) -> dict[str, list[Interval]]:
    return build_tiers(result.events, result.tracks.face_ids, result.summary_record.kinds)


def _list_curve_files(snapshot: Snapshot) -> set[str]:
    return {CURVES_FILE.format(face_id=face_id) for face_id in snapshot.view.tracks.face_ids}


def _find_stale_groups(
    snapshot: Snapshot, exports: Collection[str], redraw_overlay: bool
) -> tuple[set[str], set[str]]:
    """Return the stale groups to write now, and those that stay stale."""
    groups, directory = {"events", *snapshot.manifest.metadata.stale}, snapshot.directory
    if snapshot.summary.identities != snapshot.stored_summary.identities:
        groups |= {"tracks", "links"}
    if snapshot.log.records and snapshot.summary.revision != snapshot.stored_summary.revision:
        groups.add("overlay")
    all_groups = {*groups}
    names = ["tracks.csv", CONFIGURATION_FILE.format(stem=snapshot.summary.stem)]
    if "parquet" in exports or (directory / EXPORT_FILES["parquet"]).exists():
        names.append("tracks.parquet")
    if not all((directory / name).exists() for name in [*names, *_list_curve_files(snapshot)]):
        groups.add("tracks")
    if "overlay" in exports:
        groups.add("overlay")
    elif "overlay" in groups and (directory / EXPORT_FILES["overlay"]).exists():
        if not redraw_overlay:
            groups.remove("overlay")
        elif not is_video_available(snapshot.result):
            warn(directory, "overlay.mp4 shows earlier events; redrawing it needs the video")
            groups.remove("overlay")
    return groups, all_groups - groups


def _write_stale_files(
    snapshot: Snapshot, stale_groups: set[str], exports: Collection[str], staging_path: Path
) -> None:
    result, directory, manifest = snapshot.result, snapshot.directory, snapshot.manifest
    existing_exports = {*list_existing_exports(directory, result.source.stem)} - {"playable"}
    if "overlay" not in stale_groups:
        existing_exports.discard("overlay")
    if "parquet" in existing_exports and not find_spec("pyarrow"):
        advice = "install mien with its parquet extra, or delete that file"
        raise MienError(f"{directory}: updating events.parquet needs pyarrow; {advice}")
    exports = {*exports, *existing_exports}
    if "tracks" in stale_groups:
        write_track_files(result, staging_path, exports)
    write_videos(result, staging_path, exports)
    reuse_tracks = "tracks" not in stale_groups and not manifest.is_edited(REPORT_FILE)
    write_event_files(result, staging_path, directory, exports, reuse_tracks)
    document = read_elan_if_valid(directory, snapshot.summary)
    if document and "links" not in stale_groups and manifest.is_edited(snapshot.elan_name):
        annotations = Counter(list_face_annotations(document.event_tiers))
        if annotations == count_face_annotations(result.events):
            return  # the user's ELAN file is up to date
    write_elan_file(result, staging_path, directory, document)


def _commit_files(
    transaction: Transaction,
    manifest: Manifest,
    snapshot: Snapshot,
    stale_groups: set[str],
    overwrite: bool,
) -> tuple[list[Path], list[MienError]]:
    """Commit the staged files, except those that would replace an edited or locked file."""
    directory, metadata, elan_name = snapshot.directory, manifest.metadata, snapshot.elan_name
    is_renamed = not (summary := read_summary(directory)) or summary.input != snapshot.summary.input
    if is_renamed or manifest.get_digest(TRACKS_FILE) != snapshot.manifest.get_digest(TRACKS_FILE):
        return [], []  # the process that made that change writes newer files
    errors, is_outdated = [], False
    editable_names = {elan_name, *map(get_table_name, snapshot.view.review.codings)}
    obsolete_names = snapshot.digests.keys() - editable_names  # conflicted copies, for example
    for name in editable_names | obsolete_names:
        expected_digests = [snapshot.digests.get(name)]
        if name != elan_name or manifest.get_digest(name) == snapshot.manifest.get_digest(name):
            expected_digests.append(manifest.get_digest(name))  # a newer one may have more tiers
        path = directory / name
        if path.is_file() and compute_file_digest(path) not in expected_digests:
            is_outdated = True  # it was saved after the snapshot
            obsolete_names.discard(name)
            if name in transaction.digests:
                transaction.unstage_file(name)
    # ELAN rewrites its configuration whenever it has had to locate the curve files.
    configuration_name = CONFIGURATION_FILE.format(stem=snapshot.summary.stem)
    replaceable_names = {*editable_names, configuration_name, SUMMARY_FILE}
    for name in [*transaction.digests]:
        try:
            is_replaceable = overwrite or name in replaceable_names or metadata.is_unlisted
            if not is_replaceable and manifest.is_edited(name):
                raise make_edited_file_error(directory / name)
            require_replaceable(directory / name)
        except MienError as error:
            transaction.unstage_file(name)
            if name in editable_names and manifest.is_edited(name):
                is_outdated = True  # it is imported, and still open in the program that saved it
            else:
                errors.append(error)
    removals = [*obsolete_names]
    metadata.log_sizes = dict(snapshot.log_sizes)
    metadata.imported_digests = {
        name: digest
        for name, digest in snapshot.digests.items()
        if digest != manifest.get_digest(name) and name not in (*transaction.digests, *removals)
    }
    if is_outdated or errors:
        metadata.stale = sorted({*metadata.stale, *stale_groups})
    else:
        metadata.stale = sorted({*metadata.stale} - stale_groups)
        metadata.is_unlisted = False
        curve_names = {path.name for path in directory.glob(CURVES_FILE.format(face_id="*"))}
        curve_names -= _list_curve_files(snapshot)
        removals += [name for name in curve_names if not manifest.is_edited(name)]
    backups = transaction.commit(manifest, COMMAND, removals)
    return [path for path in backups if not path.name.endswith("_tsconf.xml")], errors
