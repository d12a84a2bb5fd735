"""Load the labelled faces and the face-free scenes."""

import zlib
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from mien.core import ibug
from mien.core.pose import fit_rotation
from training import datasets
from training.point_mapping import load_point_weights

# Mesh vertices on the forehead, nose, eye corners and cheekbones, which expressions hardly move.
RIGID_VERTICES = [10, 151, 9, 168, 6, 197, 195, 5, 4]
RIGID_VERTICES += [33, 133, 362, 263, 127, 356, 234, 454, 117, 346, 109, 338, 21, 251]
# An eye's corners, upper lid and opposite lower lid.
LEFT_EYE_VERTICES = [362, 263], [385, 386, 387], [380, 374, 373]
RIGHT_EYE_VERTICES = [133, 33], [158, 159, 160], [153, 145, 144]
EYE_VERTICES = LEFT_EYE_VERTICES, RIGHT_EYE_VERTICES
MAX_SCATTER = 0.02
HELD_OUT_FRACTION = 0.08
FLIP_X = np.array([-1, 1, 1])


def is_held_out(name: str) -> bool:
    """Return whether the image `name` is excluded from training, for evaluation."""
    return name.startswith("fairface") and zlib.crc32(name.encode()) < HELD_OUT_FRACTION * 2**32


@dataclass(frozen=True)
class LabeledFace:
    """A face image with the teacher's labels."""

    name: str
    image: np.ndarray  # greyscale
    points: np.ndarray  # (68, 3): x, y and depth, in pixels
    rotation: np.ndarray  # (3, 3)
    aperture: np.ndarray  # (2,): the lids' gap over the eye's width, left then right
    scatter: float  # the repeated fits' mean distance from their mean, in face sizes
    mesh: np.ndarray  # (vertices, 3)
    is_refitted: bool = False  # labelled by `training.profiles`, so `rotation` has the true scale

    @property
    def held_out(self) -> bool:
        """Whether the face is excluded from training, for evaluation."""
        return is_held_out(self.name)

    def flip_horizontally(self) -> LabeledFace:
        """Return the mirror image. The mesh's vertices keep their order."""
        translation = np.array([self.image.shape[1] - 1, 0, 0])
        return replace(
            self,
            image=np.ascontiguousarray(self.image[:, ::-1]),
            points=self.points[ibug.MIRROR] * FLIP_X + translation,
            rotation=self.rotation * np.outer(FLIP_X, FLIP_X),
            aperture=self.aperture[::-1],
            mesh=np.float32(self.mesh * FLIP_X + translation),
        )


def load_faces(data_directory: Path, work_directory: Path) -> list[LabeledFace]:
    """Return the faces that the teacher labelled with a scatter below `MAX_SCATTER`."""
    arrays = dict(np.load(work_directory / "meshes.npz"))
    names, meshes = arrays["names"].tolist(), arrays["meshes"]
    # The zero pose is the symmetrized mean of the London Set's frontal portraits.
    reference = meshes[["neutral_front" in name for name in names]].mean(0)
    reference = (reference + reference[arrays["mirror"]] * FLIP_X) / 2
    rigid_points = meshes[:, RIGID_VERTICES].astype(float)
    arrays["rotations"] = fit_rotation(reference[RIGID_VERTICES], rigid_points)
    arrays["openings"] = np.stack([_compute_apertures(meshes, *eye) for eye in EYE_VERTICES], 1)
    return _build_faces(data_directory, arrays, is_refitted=False)


def load_profiles(data_directory: Path, work_directory: Path) -> list[LabeledFace]:
    """Return the faces beyond the teacher's yaw range, which `training.profiles` labelled."""
    arrays = dict(np.load(work_directory / "profiles.npz"))
    return _build_faces(data_directory, arrays, is_refitted=True)


def _build_faces(
    data_directory: Path, arrays: dict[str, np.ndarray], is_refitted: bool
) -> list[LabeledFace]:
    meshes, scatters = arrays["meshes"], arrays["doubts"]
    points = load_point_weights() @ meshes
    meshes[..., 2] -= points[..., 2].mean(1, keepdims=True)
    points[..., 2] -= points[..., 2].mean(1, keepdims=True)
    labels = zip(points, arrays["rotations"], arrays["openings"], scatters, meshes, strict=True)
    rows = zip(arrays["names"].tolist(), labels, scatters, strict=True)
    labels_by_name = {name: label for name, label, scatter in rows if scatter < MAX_SCATTER}
    images = datasets.read_face_images(data_directory, grayscale=True, names=labels_by_name)
    return [LabeledFace(name, image, *labels_by_name[name], is_refitted) for name, image in images]


def _compute_apertures(
    meshes: np.ndarray, corners: list[int], upper_lid: list[int], lower_lid: list[int]
) -> np.ndarray:
    gap = np.linalg.norm((meshes[:, upper_lid] - meshes[:, lower_lid]).mean(1)[:, :2], axis=1)
    return gap / np.linalg.norm(meshes[:, corners[0]] - meshes[:, corners[1]], axis=1)


def load_scenes(data_directory: Path, work_directory: Path) -> list[np.ndarray]:
    """Return the greyscale scenes, with each possible face's box filled with its mean."""
    scenes = [image for _, image in datasets.read_images(data_directory, "scenes", grayscale=True)]
    boxes = np.load(work_directory / "meshes.npz")["scene_faces"].astype(int)
    for index, x, y, width, height in boxes:
        region = scenes[index][max(y, 0) : y + height, max(x, 0) : x + width]
        region[:] = region.mean() if region.size else 0
    return scenes
