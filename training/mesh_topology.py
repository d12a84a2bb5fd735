"""Vertex indices of the teacher's mesh. Left and right are the person's own."""

VERTEX_COUNT = 478
SKIN_VERTEX_COUNT = 468  # the other vertices are the irises, which move with the gaze
OUTER_EYE_CORNERS = [33, 263]  # right, left
MOUTH_CORNERS = [61, 291]
# Each lid runs from the outer corner to the inner one. The first of a pair is the left eye.
UPPER_LIDS = [
    [263, 466, 388, 387, 386, 385, 384, 398, 362],
    [33, 246, 161, 160, 159, 158, 157, 173, 133],
]
LOWER_LIDS = [
    [263, 249, 390, 373, 374, 380, 381, 382, 362],
    [33, 7, 163, 144, 145, 153, 154, 155, 133],
]
IRIS_CENTERS = [473, 468]
IRIS_RIMS = [[474, 475, 476, 477], [469, 470, 471, 472]]
BROW_CENTERS = [[334, 296, 295, 282], [105, 66, 65, 52]]
BROW_ENDS = [276, 283, 285, 293, 300, 336, 46, 53, 55, 63, 70, 107]
# The inner edges of the lips, from the right corner to the left one.
UPPER_LIP = [78, 191, 80, 81, 82, 13, 312, 311, 310, 415, 308]
LOWER_LIP = [78, 95, 88, 178, 87, 14, 317, 402, 318, 324, 308]
OUTER_LIPS = [61, 185, 40, 39, 37, 0, 267, 269, 270, 409, 291]
OUTER_LIPS += [375, 321, 405, 314, 17, 84, 181, 91, 146]
NOSE_RIDGE = [8, 168, 6, 197, 195, 5, 4, 1]
OUTLINE = [10, 338, 297, 332, 284, 251, 389, 356, 454, 323, 361, 288, 397, 365, 379, 378, 400, 377]
OUTLINE += [152, 148, 176, 149, 150, 136, 172, 58, 132, 93, 234, 127, 162, 21, 54, 103, 67, 109]
# On the forehead, nose, eye corners and cheekbones, which expressions hardly move.
RIGID_VERTICES = [10, 151, 9, 168, 6, 197, 195, 5, 4]
RIGID_VERTICES += [33, 133, 362, 263, 127, 356, 234, 454, 117, 346, 109, 338, 21, 251]
