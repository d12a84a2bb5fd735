"""Compose synthetic scenes from head images, and track them."""

import cv2
import numpy as np
import skimage.data
from support.factories import exclude_looks

from mien.core.settings import Settings
from mien.events import find_events
from mien.face.detection import create_backend
from mien.media.frame import Frame
from mien.tracking.tracker import track_faces

FRAME_RATE = 15


def crop_heads(puppet):
    """Return the heads of two different people, each 150 pixels square."""
    astronaut = cv2.resize(skimage.data.astronaut()[20:210, 130:320], (150, 150))
    return puppet.portrait[30:180, 55:205], astronaut


def compose_scene(*layers, size=(480, 200)):
    """Draw each of `layers`, a tuple (image, x, y), on a grey background."""
    scene = np.full((size[1], size[0], 3), 90, np.uint8)
    for image, x, y in layers:
        translation = np.array([[1.0, 0, x], [0, 1, y]])
        cv2.warpAffine(image, translation, size, scene, borderMode=cv2.BORDER_TRANSPARENT)
    return scene


def track_images(images, frame_rate=FRAME_RATE, **options):
    frames = (Frame.from_rgb(rgb, index, index / frame_rate) for index, rgb in enumerate(images))
    return track_faces(frames, create_backend(Settings()), **options)


def detect_event_types(tracks):
    """Return the type of each event, except looks and smiles: the astronaut smiles throughout."""
    events = exclude_looks(find_events(tracks))
    return [event.trial_type for event in events if event.trial_type != "smile"]
