"""The package version, and the algorithm versions that decide when a stored result is outdated."""

__version__ = "0.3.0"

# Increment a stage's number whenever a code change alters its output. Changed weights are detected
# by their checksums. A new "tracking" version makes `analyze` track again; a new "events" version
# reruns only the detectors, on the stored tracks.
ALGORITHM_VERSIONS: dict[str, int] = {"tracking": 5, "events": 5}
