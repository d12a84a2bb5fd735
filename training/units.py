"""The action units that are labelled, and the teacher's blendshapes behind each."""

# The indices of the blendshape model's outputs that are averaged.
BLENDSHAPES_BY_UNIT = {
    "au01": [3],  # browInnerUp
    "au02_left": [4],  # browOuterUp
    "au02_right": [5],
    "au04_left": [1],  # browDown
    "au04_right": [2],
    "au05_left": [21],  # eyeWide
    "au05_right": [22],
    "au12_left": [44],  # mouthSmile
    "au12_right": [45],
    "au15": [30, 31],  # mouthFrown
    "au17": [42],  # mouthShrugLower
    "au20": [46, 47],  # mouthStretch
    "au26": [25],  # jawOpen
}
UNITS = list(BLENDSHAPES_BY_UNIT)


def get_opposite_unit(name: str) -> str:
    """Return the name that a unit has in a mirror image."""
    if name.endswith("_left"):
        return name.replace("_left", "_right")
    return name.replace("_right", "_left")
