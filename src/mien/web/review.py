"""The review server's routes, and `mien.review`. No route takes a file path."""

import html
import threading
from pathlib import Path
from typing import Self
from urllib.parse import urlencode

from flask import Response, abort, redirect, request, send_file
from flask.typing import ResponseReturnValue

from mien.annotation.operations import InvalidEditError
from mien.annotation.requests import parse_request
from mien.annotation.sampling import SampleDesign
from mien.annotation.state import normalize_coder_name
from mien.core.errors import MienError
from mien.core.settings import SAMPLE_SECONDS, PathLike
from mien.storage.corpus_table import read_failures
from mien.storage.directory import get_table_name
from mien.storage.review_plan import store_blank_coder
from mien.storage.study_index import list_incomplete_results
from mien.study.agreement import FIRST, MIEN
from mien.visualization.report import describe_page, describe_recording, render_json, render_page
from mien.web.media import (
    find_playable_copies,
    find_video,
    has_video,
    read_probes,
    render_thumbnail,
)
from mien.web.recordings import Coder, Study
from mien.web.server import ASSET_DIRECTORY, Server, render_head

PORTS = range(20_000, 30_000)


def review(
    results: PathLike,
    coder: str | None = None,
    *,
    blank: bool = False,
    sample: float | None = None,
    sample_seconds: float = SAMPLE_SECONDS,
    seed: int = 0,
    port: int | None = None,
    open_browser: bool = True,
    wait: bool = True,
) -> ReviewServer:
    """Serve the page for correcting results in a browser. Every edit is saved as it is made.

    Parameters
    ----------
    results : path
        A result directory, or a directory of them.
    coder : str, optional
        The name of a second coder, who sees no other coding.
    blank : bool
        Start `coder` from no events, not from the detections. The study remembers this.
    sample : float, optional
        Draw this percentage of each person's tracked time at random, store it with the results,
        and open its first unchecked interval. A stored sample is reused, or extended.
    sample_seconds : float
        The length of a sampled interval.
    seed : int
        The seed of the sample.
    port : int, optional
        The port on 127.0.0.1. By default a study keeps one port.
    open_browser : bool
        Open the page in the default browser.
    wait : bool
        Print the page's address, and block until Ctrl-C. Otherwise return at once.

    Returns
    -------
    ReviewServer
        A context manager. Without `wait`, the page is at its `address` until its `close()`.
    """
    design = None if sample is None else SampleDesign(sample, sample_seconds, seed)
    review_server = ReviewServer(Path(results), coder, blank, port, design)
    if wait:
        print(f"Review at {review_server.address}")
        print("Every edit is saved as you make it. Ctrl-C stops.", flush=True)
    if open_browser:
        review_server.server.open_browser()
    if wait:
        with review_server:
            review_server.server.wait()
    return review_server


class ReviewServer:
    """A running review server. Its page is at `address` until `close` is called."""

    def __init__(
        self,
        results: Path,
        coder: str | None,
        blank: bool,
        port: int | None,
        design: SampleDesign | None = None,
    ) -> None:
        if blank and coder is None:
            raise MienError("only a second coder can start from no events; --blank needs --coder")
        self._study, self._opens_sample = Study(results), design is not None
        self._fixed_coder = None if coder is None else self._validate_coder(coder)
        if design:
            self._study.draw_sample(design)
        if self._fixed_coder and blank:
            store_blank_coder(self._study.root, self._fixed_coder)
        self._thumbnail_lock = threading.Lock()
        # A study keeps its port between review sessions. The pages then share an origin, so the
        # browser gives a new page any edits that the previous one could not send.
        self.server = Server(port, PORTS[int(self._study.key, 16) % len(PORTS)])
        self.address = self.server.address
        app = self.server.app
        app.get("/")(self._redirect_root)
        app.get("/study")(self._get_study_page)
        app.get("/progress")(self._get_progress)
        app.get("/portrait")(self._get_thumbnail)
        app.get("/recording")(self._get_recording_page)
        app.get("/state")(self._get_state)
        app.get("/video")(self._get_video)
        app.get("/probes")(self._get_probes)
        app.get("/sample")(self._get_sample_progress)
        app.post("/coder")(self._register_coder)
        app.post("/convert")(self._convert_video)
        app.post("/edit")(self._save_edit)
        app.register_error_handler(MienError, _make_error_response)
        self._study.start()
        self.server.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Stop the server, and update every derived file."""
        self.server.close()
        self._study.close()

    def _parse_name(self) -> str:
        name = request.args.get("recording", "")
        return name if name in self._study.directories else abort(404)

    def _parse_coder(self) -> Coder:
        if self._fixed_coder:
            return self._fixed_coder
        name = request.args.get("coder")
        return self._validate_coder(name) if name else None

    def _validate_coder(self, text: str) -> str:
        """Return a second coder's name as it is stored. A reserved one must have a coding."""
        name, directories = normalize_coder_name(text), self._study.directories.values()
        if name.casefold() in (FIRST, MIEN) and not any(
            (directory / get_table_name(name)).exists() for directory in directories
        ):
            reason = f"mien compare uses {FIRST!r} for the first coder and {MIEN!r} for detections"
            raise MienError(f"{name!r} cannot be a coder's name, because {reason}")
        return name

    def _register_coder(self) -> ResponseReturnValue:
        body = request.get_json()
        if not isinstance(body, dict) or not isinstance(body.get("name"), str):
            abort(400)
        name = self._validate_coder(body["name"])
        if body.get("blank"):
            store_blank_coder(self._study.root, name)
        return {"name": name}

    def _render_session(self) -> str:
        """Return the element that gives every page the study, its recordings and the coder."""
        session = {
            "study": self._study.key,
            "recordings": list(self._study.directories),
            "keys": list(self._study.recording_keys.values()),
            "coder": self._parse_coder(),
            "isFixed": self._fixed_coder is not None,
        }
        return render_json("sitting", session)

    def _redirect_root(self) -> ResponseReturnValue:
        if self._opens_sample:
            for row in self._study.read_sample_progress(self._fixed_coder):
                if row["remaining"]:
                    query = urlencode({"recording": row["recording"]})
                    return redirect(f"recording?{query}#sample")
        if self._study.is_single:
            [name] = self._study.directories
            return redirect("recording?" + urlencode({"recording": name}))
        return redirect("study")

    def _get_study_page(self) -> ResponseReturnValue:
        entries = [
            {"name": name, **describe_recording(self._study.read_summary(name))}
            for name in self._study.scan_directories()
        ]
        data = self._render_session() + render_json("entries", entries)
        page = (ASSET_DIRECTORY / "study.html").read_text("utf-8")
        page = page.replace("<!-- head -->", render_head("study.js", "study.css"))
        page = page.replace("<!-- problems -->", _render_problems(self._study.root))
        page = page.replace("<!-- title -->", html.escape(self._study.root.name))
        return page.replace("<!-- data -->", data).encode(errors="replace")

    def _get_progress(self) -> ResponseReturnValue:
        return self._study.read_progress(self._parse_name(), self._parse_coder())

    def _get_sample_progress(self) -> ResponseReturnValue:
        return self._study.read_sample_progress(self._parse_coder())

    def _get_thumbnail(self) -> ResponseReturnValue:
        name, location = self._parse_name(), tuple(request.args.getlist("place", type=float))
        if len(location) != 4 or not all(abs(value) < 1e7 for value in location):  # False for NaN
            abort(400)
        summary = self._study.read_summary(name)
        with self._thumbnail_lock:  # each open video takes memory
            video = find_video(self._study.directories[name], summary)
            image = render_thumbnail(video, summary.settings.fps, location)
        return Response(image, mimetype="image/jpeg")

    def _get_recording_page(self) -> ResponseReturnValue:
        name = self._parse_name()
        recording = self._study.open_recording(name)
        state, track_lines = recording.get_page_data(self._parse_coder())
        summary, query = recording.editor.summary, urlencode({"recording": name})
        copies = find_playable_copies(recording.directory, summary)
        urls = [f"video?{query}&location={location}" for location in copies]
        if has_video(summary) and summary.is_on_player_clock:
            urls.append(f"video?{query}")
        metadata = describe_page(summary, urls) | {"coding": state, "hasVideo": has_video(summary)}
        head = render_head("recording.js", "page.css", "editing.css") + self._render_session()
        lines = render_page(summary.input, head, metadata, track_lines)
        return Response(line.encode(errors="replace") for line in lines)

    def _get_state(self) -> ResponseReturnValue:
        recording = self._study.open_recording(self._parse_name())
        return recording.get_state(self._parse_coder(), request.args.get("revision"))

    def _find_video(self) -> Path:
        """Return the converted copy at the request's `location`, or without one the input."""
        name, location = self._parse_name(), request.args.get("location")
        directory, summary = self._study.directories[name], self._study.read_summary(name)
        if location:
            return find_playable_copies(directory, summary).get(location) or abort(404)
        video = find_video(directory, summary)
        return video if video.is_file() else abort(404)

    def _get_video(self) -> ResponseReturnValue:
        # Browsers detect the format from the bytes. The MIME type only prevents rendering as HTML.
        return send_file(self._find_video(), "video/mp4", download_name="video", etag=False)

    def _get_probes(self) -> ResponseReturnValue:
        with self._thumbnail_lock:
            return read_probes(self._find_video(), self._study.read_summary(self._parse_name()))

    def _convert_video(self) -> ResponseReturnValue:
        return {"share": self._study.convert_video(self._parse_name())}

    def _save_edit(self) -> ResponseReturnValue:
        body, coder = request.get_json(), self._parse_coder()
        if not isinstance(body, dict) or not isinstance(body.get("id"), str):
            abort(400)
        if (request.args.get("coder") or "").casefold() != (coder or "").casefold():
            abort(403)  # the edit is another coder's, and stays queued for their next session
        key = request.args.get("key")
        name = self._study.find_recording(key) if key else self._parse_name()
        try:
            recording = self._study.open_recording(name)
            return recording.save_edit(parse_request(body), coder, request.args.get("analysis"))
        finally:
            self._study.schedule_refresh(name)


def _render_problems(root: Path) -> str:
    """Return a notice for each recording of the study that has no usable result."""
    failures = read_failures(root).items()
    messages = [f"{Path(source).name} could not be analysed: {error}" for source, error in failures]
    advice = "Wait until it has synced, or analyse it again."
    messages += (f"{path.name} is incomplete. {advice}" for path in list_incomplete_results(root))
    return "".join(f'<p class="notice">{html.escape(message)}</p>' for message in messages)


def _make_error_response(error: MienError) -> Response:
    """Return status 409 if a retry cannot succeed, and 503 if it may."""
    status = 409 if isinstance(error, InvalidEditError) else 503
    return Response(str(error).encode(errors="replace"), status, mimetype="text/plain")
