"""Robust parameterized component analysis: joint estimation of an image subspace and its warps.

The package operates on arrays and is not specific to faces. A transform is a 3x3 matrix that maps
aligned coordinates (x, y, 1) to input coordinates.
"""

from mien.subspace.alignment import Alignment, align
from mien.subspace.eigentracking import Eigentracker, update
from mien.subspace.inputs import Settings
from mien.subspace.model import Eigenspace, Subspace
from mien.subspace.warps import warp_image, warp_points

__all__ = [
    "Alignment",
    "Eigenspace",
    "Eigentracker",
    "Settings",
    "Subspace",
    "align",
    "update",
    "warp_image",
    "warp_points",
]
