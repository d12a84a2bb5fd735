"""The 68 points of the iBUG scheme. Left and right are the person's own."""

import numpy as np

POINT_COUNT = 68
JAW = np.arange(0, 17)
BROWS = np.arange(17, 27)
NOSE = np.arange(27, 36)
RIGHT_EYE = np.arange(36, 42)
LEFT_EYE = np.arange(42, 48)
MOUTH = np.arange(48, 68)
INNER = np.arange(17, 68)
OUTER_EYE_CORNERS = (36, 45)

# The index of each point's mirror image.
MIRROR = np.r_[
    16:-1:-1, 26:16:-1, 27:31, 35:30:-1, [45, 44, 43, 42, 47, 46, 39, 38, 37, 36, 41, 40],
    54:47:-1, 59:54:-1, 64:59:-1, 67:64:-1,
]  # fmt: skip

# The polylines that draw a face. A closed one repeats its first point.
CONTOURS = (
    JAW, BROWS[:5], BROWS[5:], NOSE[:4], NOSE[4:],
    np.r_[RIGHT_EYE, 36], np.r_[LEFT_EYE, 42], np.r_[48:60, 48], np.r_[60:68, 60],
)  # fmt: skip
