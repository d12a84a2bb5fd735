"""Count split and merged identities: python benchmarks/identity_errors.py CLIP...

Each clip shows a different person. Each is paired with the next, and short shots sampled from the
two are concatenated, with one person or both, on either side, and with varying gain.
"""

import argparse
from collections import Counter
from collections.abc import Iterator
from itertools import islice, pairwise
from pathlib import Path
from random import Random

import cv2
import numpy as np

from mien.core.settings import Settings
from mien.face.detection import create_backend
from mien.media.frame import Frame
from mien.media.video import Video
from mien.tracking.tracker import track_faces

WIDTH, HEIGHT, FRAME_RATE = 320, 240, 10
SHOTS, SHOT_FRAMES, GAP_FRAMES = 8, 12, 8
# The possible layouts of a shot: the index of the person on the left and on the right.
LAYOUTS = {
    "never together": [(0, None), (1, None)],
    "coming and going": [(0, 1), (1, 0), (0, None), (None, 0), (1, None), (None, 1)],
}
Layout = tuple[int | None, int | None]


def read_images(clip: Path) -> list[np.ndarray]:
    """Return every third of the first 900 frames of `clip`, padded to WIDTH by HEIGHT."""
    images = []
    with Video(clip) as video:
        for frame in islice(video, 0, 900, 3):
            width, height = frame.display.size
            scale = min(WIDTH / width, HEIGHT / height)
            rgb = cv2.resize(frame.to_rgb(), None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA)
            padding = (0, HEIGHT - len(rgb)), (0, WIDTH - rgb.shape[1]), (0, 0)
            images.append(np.pad(rgb, padding))
    return images


def generate_frames(
    people: tuple[list[np.ndarray], ...], shots: list[Layout], random: Random
) -> Iterator[Frame]:
    """Yield the frames of `shots`, with a gap in time before the next."""
    for shot, layout in enumerate(shots):
        gain, starts = random.uniform(0.75, 1.15), [random.random(), random.random()]
        for step in range(SHOT_FRAMES):
            tiles = [np.zeros((HEIGHT, WIDTH, 3), np.uint8)] * 2
            for side, person in enumerate(layout):
                if person is not None:
                    images = people[person]
                    tiles[side] = images[int(starts[side] * (len(images) - SHOT_FRAMES)) + step]
            index = shot * (SHOT_FRAMES + GAP_FRAMES) + step
            image = cv2.convertScaleAbs(np.hstack(tiles), alpha=gain)
            yield Frame.from_rgb(image, index, index / FRAME_RATE)


def main() -> None:
    """Print the mean id count per video, and the number of videos with a merged identity."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clips", type=Path, nargs="+")
    parser.add_argument("--people", type=int, help="the person count to give the tracker")
    args = parser.parse_args()
    totals = {name: Counter[str]() for name in LAYOUTS}
    for seed, pair in enumerate(pairwise(map(read_images, args.clips))):
        for name, layouts in LAYOUTS.items():
            random = Random(seed)
            shots = layouts[:2] + random.choices(layouts, k=SHOTS - 2)
            frames = generate_frames(pair, shots, random)
            tracks = track_faces(frames, create_backend(Settings()), person_count=args.people)
            people_by_id = {face_id: set[int | None]() for face_id in tracks.face_ids}
            for tracklet in tracks.stretches():
                layout = shots[tracklet.frame[0] // (SHOT_FRAMES + GAP_FRAMES)]
                people_by_id[tracklet.face_id[0]].add(layout[int(tracklet.place[0, 0] > WIDTH)])
            is_merged = any(len(people) > 1 for people in people_by_id.values())
            totals[name].update(videos=1, ids=len(people_by_id), merged=int(is_merged))
    for name, total in totals.items():
        ids, merged = total["ids"] / total["videos"], f"{total['merged']} of {total['videos']}"
        print(f"{name}: {ids:.2f} ids per video; two people merged in {merged}")


if __name__ == "__main__":
    main()
