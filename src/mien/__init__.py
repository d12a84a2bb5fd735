"""Turn a video of a face into a timeline of events and a compact appearance model.

Points are (x, y) pixels of the displayed frame, with (0, 0) at the centre of the top-left pixel.
Angles are in degrees, with OpenFace's signs. Times are in seconds, as a media player shows them.
Left and right are the person's. A missing value is NaN.
"""

import lazy_loader

# `__init__.pyi` lists the exports. Each is imported on first use, to keep `import mien` fast.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
