"""Fitting every frame against tracking (Fig. 8): python benchmarks/asm_jitter.py DATA.

It runs on the first 200 frames of the Talking Face video. Jitter is the median length of the inner
points' second difference, in % of eye span, so it includes the speaker's motion.
"""

from itertools import islice

import numpy as np
from asm_common import parse_arguments, save_figure
from matplotlib.figure import Figure

from mien.core import ibug
from mien.core.settings import CHOICES, Settings
from mien.face.detection import confirm_proposals, create_backend
from mien.media.video import Video
from mien.tracking.tracker import track_faces

FRAME_COUNT = 200
PLOTTED_POINTS = {"jaw": 4, "nose tip": 30}


def fit_every_frame(images: list[np.ndarray], settings: Settings) -> np.ndarray:
    """Return (frames, 68, 2) points, fitted frame to frame without optical flow or smoothing."""
    backend = create_backend(settings)
    proposals = backend.propose_windows(images[0], thorough=True)
    fitter, face = confirm_proposals(backend, images[0], proposals, [])[0]
    points = []
    for luma in images:
        face = fitter.fit_landmarks(luma, face.points)
        points.append(face.points)
    return np.array(points)


def measure_jitter(points: np.ndarray) -> float:
    """Return the jitter of (frames, 68, 2) `points`."""
    span = np.median(np.linalg.norm(points[:, 36] - points[:, 45], axis=1))
    accelerations = np.linalg.norm(np.diff(points[:, ibug.INNER], 2, axis=0), axis=2)
    return float(100 * np.median(accelerations) / span)


def main() -> None:
    """Print each feature's jitter, with and without tracking."""
    arguments = parse_arguments(__doc__)
    with Video(arguments.data / "eval/blinks/talking_face.webm") as video:
        frames = list(islice(video, FRAME_COUNT))
    figure = Figure((9, 3.6))
    for row, feature in zip(figure.subplots(2, 2, sharex=True), CHOICES["feature"], strict=True):
        settings = Settings(method="asm", feature=feature)
        methods = {
            "searched every frame": fit_every_frame([frame.luma for frame in frames], settings),
            "tracked": track_faces(frames, create_backend(settings)).of_face(0).points,
        }
        for (method, points), color in zip(methods.items(), ("C0", "C3"), strict=True):
            print(f"{feature}, {method}: jitter {measure_jitter(points):.2f}")
            for axes, (name, point) in zip(row, PLOTTED_POINTS.items(), strict=True):
                axes.plot(points[:, point, 1], color=color, linewidth=0.8, label=method)
                axes.set_ylabel(f"{feature}\n{name}, y in pixels")
    entries = figure.axes[0].get_legend_handles_labels()
    figure.legend(*entries, loc="upper center", ncols=2, frameon=False)
    figure.supxlabel("frame", fontsize=9)
    figure.subplots_adjust(wspace=0.3)
    save_figure(figure, arguments.figures, "jitter")


if __name__ == "__main__":
    main()
