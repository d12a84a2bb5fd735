import numpy as np

from mien.core.points import PointRows
from mien.core.pose import convert_pose_to_rotation, convert_rotation_to_pose
from mien.core.tracks import Tracks


def make_tracks(time, **columns):
    """Return one stationary face with open eyes and no landmarks. `columns` override fields."""
    row_count = len(time)
    defaults = {
        "face_id": np.zeros(row_count, int),
        "stretch": np.zeros(row_count, int),
        "confidence": np.ones(row_count),
        "pose": np.zeros((row_count, 3)),
        "openness": np.ones((row_count, 2)),
        "place": np.ones((row_count, 3)),
    }
    no_points = PointRows.from_array(np.empty((row_count, 0, 2)))
    return Tracks(np.arange(row_count), time, **defaults | columns, point_rows=no_points)


def rotate_camera(pose, camera_pose):
    """Return `pose` as measured by a camera that is rotated by `camera_pose`, in degrees."""
    camera_rotation = convert_pose_to_rotation(np.array(camera_pose))
    return convert_rotation_to_pose(camera_rotation @ convert_pose_to_rotation(pose))
