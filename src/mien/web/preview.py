"""Show live frames in the browser, with their faces and events. No image is stored."""

import base64
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from flask import request

from mien.core.events import Event, describe_event
from mien.core.face import Face
from mien.media.frame import Frame
from mien.media.writing import downscale_image
from mien.pipeline.live import FrameFaces, LiveItem, Watch
from mien.visualization.report import describe_labels, get_contours
from mien.web.media import encode_jpeg
from mien.web.server import ASSET_DIRECTORY, Server, render_head

MAX_IMAGE_SIDE = 960  # pixels
MAX_EVENTS = 30
POLL_SECONDS = 1.0
CLOSE_SECONDS = 2.0  # the timeout for a page to receive the last state


class _FrameState(NamedTuple):
    number: int
    frame: Frame
    faces: Mapping[int, Face]
    active: tuple[tuple[int, str], ...]


class Preview:
    """A context manager that serves a page, at `address`, with the newest frame."""

    def __init__(self, open_browser: bool = True) -> None:
        self._server = Server()
        self.address = self._server.address
        self._latest: _FrameState | None = None
        self._sent_number = 0  # of the last state that a page acknowledged
        self._events: deque[dict[str, Any]] = deque(maxlen=MAX_EVENTS)
        self._condition = threading.Condition()
        self._server.app.get("/")(self._get_page)
        self._server.app.get("/frame")(self._get_frame)
        self._server.start()
        if open_browser:
            self._server.open_browser()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._condition:  # an open page must receive the events that ended with the source
            if self._sent_number and (latest := self._latest):
                self._condition.wait_for(lambda: self._sent_number == latest.number, CLOSE_SECONDS)
        self._server.close()

    def show_items(self, watch: Watch) -> Iterator[LiveItem]:
        """Yield the items of `watch`, which must include `FrameFaces`, and show them."""
        events: list[Event] = []
        try:
            for item in watch:
                if isinstance(item, FrameFaces):
                    self.show_frame(item.frame, item.faces, events, watch.list_active_events())
                    events = []
                elif isinstance(item, Event):
                    events.append(item)
                yield item
        finally:
            if events and self._latest:
                self.show_frame(self._latest.frame, self._latest.faces, events)

    def show_frame(
        self,
        frame: Frame,
        faces: Mapping[int, Face],
        events: Iterable[Event] = (),
        active: Iterable[tuple[int, str]] = (),
    ) -> None:
        """Store `frame`, its `faces` by id, the `events` that just ended and those still `active`.

        `active` holds (face id, label) pairs. A server thread encodes the frame on request.
        """
        with self._condition:
            number = self._latest.number + 1 if self._latest else 1
            self._latest = _FrameState(number, frame, dict(faces), tuple(active))
            for event in events:
                self._events.append(describe_event(event) | {"reported_at": frame.time})
            self._condition.notify_all()

    def _get_page(self) -> str:
        page = (ASSET_DIRECTORY / "preview.html").read_text("utf-8")
        return page.replace("<!-- head -->", render_head("preview.js", "preview.css"))

    def _get_frame(self) -> dict[str, Any]:
        """Long-poll for a frame that is newer than the page's. Return {} on timeout."""
        last_number = request.args.get("after", 0, type=int)
        with self._condition:
            self._sent_number = last_number
            self._condition.notify_all()
            self._condition.wait_for(
                lambda: self._latest and self._latest.number > last_number, POLL_SECONDS
            )
            latest, events = self._latest, list(self._events)
        if latest is None or latest.number <= last_number:
            return {}
        rgb = latest.frame.to_rgb()
        labels = {event["trial_type"] for event in events} | {label for _, label in latest.active}
        image = encode_jpeg(downscale_image(rgb, MAX_IMAGE_SIDE))
        return {
            "number": latest.number,
            "time": latest.frame.time,
            "size": [rgb.shape[1], rgb.shape[0]],
            "jpeg": base64.b64encode(image).decode(),
            "faces": [_describe_face(face_id, face) for face_id, face in latest.faces.items()],
            "begun": latest.active,
            "events": events,
            "labels": describe_labels(labels),
        }


def _describe_face(face_id: int, face: Face) -> dict[str, Any]:
    points = np.nan_to_num(face.points.astype(float)).round(1).ravel().tolist()
    values = face.get_curve_values().items()
    return {
        "face_id": int(face_id),
        "points": points,
        "contours": get_contours(len(face.points)),
        "signals": {name: None if np.isnan(value) else float(value) for name, value in values},
    }
