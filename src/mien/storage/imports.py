"""Store what a result's edited views, or an earlier release's files, add to its annotation log."""

from dataclasses import replace
from pathlib import Path

from mien.annotation.external_edits import read_elan_edition
from mien.io.files import compute_file_digest
from mien.io.track_files import save_tracks
from mien.storage import history
from mien.storage.directory import COMMAND, REVIEW_FILE, TRACKS_FILE
from mien.storage.log_files import LogWriter
from mien.storage.manifest import FORMAT_VERSION, Transaction, begin_transaction, lock_directory
from mien.storage.snapshot import ReadOptions, Snapshot, read_snapshot


def import_edits(directory: Path, options: ReadOptions) -> Snapshot:
    """Read `directory`, and store its pending records. The edited files go to the history too."""
    options = replace(options, for_writing=True)
    snapshot = read_snapshot(directory, options)
    if not snapshot.pending_records and not _needs_upgrade(snapshot):
        return snapshot
    with begin_transaction(directory) as transaction, lock_directory(directory):
        snapshot, writer = read_snapshot(directory, options), LogWriter(directory)
        if records := snapshot.pending_records:
            writer.append_records(records)
            names = [name for name in snapshot.digests if snapshot.manifest.is_edited(name)]
            reason = f"taken from {records[-1].origin}"
            if REVIEW_FILE in snapshot.digests:
                names, reason = [*snapshot.digests], "before the upgrade to an annotation log"
            history.create_version(directory, names, reason, snapshot.summary)
        if _needs_upgrade(snapshot):
            _upgrade_directory(snapshot, transaction)
    return replace(snapshot, pending_records=(), log_sizes={**snapshot.log_sizes, **writer.sizes})


def _needs_upgrade(snapshot: Snapshot) -> bool:
    """Return whether the directory is from an earlier release, or has lost its manifest."""
    manifest = snapshot.manifest
    is_listed = manifest.get_digest(TRACKS_FILE) and snapshot.detections.is_stored
    return manifest.format_version < FORMAT_VERSION or not is_listed


def _upgrade_directory(snapshot: Snapshot, transaction: Transaction) -> None:
    """Store the detections if they are missing, and a manifest that earlier releases refuse."""
    manifest, detections, directory = snapshot.manifest, snapshot.detections, snapshot.directory
    metadata = manifest.metadata
    metadata.is_unlisted = metadata.is_unlisted or COMMAND not in manifest.digests
    metadata.stale = sorted({"events", "tracks", "links", *metadata.stale})
    if edition := read_elan_edition(directory / snapshot.elan_name):
        metadata.elan_editions = metadata.elan_editions | dict([edition])
    if detections.is_stored:
        digest = compute_file_digest(directory / TRACKS_FILE)
        manifest.digests.setdefault(COMMAND, {})[TRACKS_FILE] = digest
    else:
        save_tracks(detections.tracks, transaction.path / TRACKS_FILE, detections.encoded_events)
        detections.is_stored = True
    transaction.compute_digests(fsync=True)
    transaction.commit(manifest, COMMAND)
