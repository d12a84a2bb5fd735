"""The result store: reading, writing and versioning a directory of results.

The detections are in `tracks.npz`, and the annotations in `annotations/`. All other files are
views. `snapshot` reads a directory, `editor` appends to its log, `view_edits` imports edited views,
and `derived_files` writes them. `manifest` serializes writers, and first copies any file that a
user edited to `history`. `study_index` lists a study's recordings.
"""
