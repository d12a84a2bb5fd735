"""Generate the inputs of `speed.py` from the public data sets. Existing files are kept."""

import shutil
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path

import av
import cv2
import numpy as np

from mien.io.files import write_file_atomically
from mien.media.video import Video
from mien.media.writing import write_video

FPS = 30


def make_inputs(data: Path, work_directory: Path) -> None:
    source = data / "eval/blinks/focus_mahie_test_1.avi"

    def read_frames(path: Path = source) -> Iterator[np.ndarray]:
        with Video(path) as video:
            yield from (frame.to_rgb() for frame in video)

    def make_writer(images: Iterable[np.ndarray]) -> Callable[[Path], None]:
        frames = ((index / FPS, rgb) for index, rgb in enumerate(images))
        return lambda path: write_video(path, frames, FPS, crf=23)

    def tile_four_times(rgb: np.ndarray) -> np.ndarray:
        return np.tile(cv2.resize(rgb, (320, 240), interpolation=cv2.INTER_AREA), (2, 2, 1))

    writers = {
        "minute.mp4": make_writer(read_frames()),
        "short.mp4": make_writer(islice(read_frames(), 3 * FPS)),
        "hd.mp4": make_writer(cv2.resize(rgb[60:420], (1920, 1080)) for rgb in read_frames()),
        "four_faces.mp4": make_writer(map(tile_four_times, read_frames())),
        "no_face.mp4": make_writer(np.tile(rgb[:, :160], (1, 4, 1)) for rgb in read_frames()),
        "acting.mp4": make_writer(read_frames(data / "clips/acting.mp4")),
        "active.mp4": lambda path: repeat_clip(work_directory / "acting.mp4", 7, path),
        "webcam.mp4": lambda path: repeat_clip(work_directory / "minute.mp4", 3, path),
        "long.mp4": lambda path: repeat_clip(work_directory / "webcam.mp4", 10, path),
        "coding.tsv": lambda path: shutil.copyfile(source.with_suffix(".tsv"), path),
        "still.png": lambda path: cv2.imwrite(str(path), next(read_frames())[..., ::-1]),
    }
    for name, write_file in writers.items():
        if not (work_directory / name).exists():
            with write_file_atomically(work_directory / name) as temporary_path:
                write_file(temporary_path)
    for name, count in (("few", 40), ("many", 200)):
        (work_directory / name).mkdir(exist_ok=True)
        for points_path in sorted((data / "eval/landmarks/lfpw-train").glob("*.pts"))[:count]:
            for file in (points_path, points_path.with_suffix(".webp")):
                shutil.copyfile(file, work_directory / name / file.name)


def repeat_clip(source: Path, repeat_count: int, path: Path) -> None:
    """Concatenate `repeat_count` copies of `source` without re-encoding."""
    with av.open(source) as template, av.open(path, "w") as output:
        stream = output.add_stream_from_template(template.streams.video[0])
        duration = template.streams.video[0].duration
        for index in range(repeat_count):
            with av.open(source) as container:
                for packet in filter(lambda packet: packet.size, container.demux(video=0)):
                    packet.pts += index * duration
                    packet.dts += index * duration
                    packet.stream = stream
                    output.mux(packet)
