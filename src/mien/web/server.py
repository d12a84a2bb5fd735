"""A web server on the loopback interface that requires a random token in every URL."""

import secrets
import socket
import threading
import time
import webbrowser
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from flask import Flask, Response, abort, request, send_file
from werkzeug.exceptions import NotFound
from werkzeug.middleware.dispatcher import DispatcherMiddleware
from werkzeug.serving import WSGIRequestHandler, make_server

from mien.core.errors import MienError
from mien.visualization.report import ASSET_DIRECTORY as REPORT_ASSET_DIRECTORY

ASSET_DIRECTORY = Path(__file__).parent / "assets"
LOOPBACK_HOST = "127.0.0.1"
MAX_REQUEST_BYTES = 100_000
_MIME_TYPES = {".js": "text/javascript", ".css": "text/css"}  # Windows may register other types
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data: blob:; "
        "media-src 'self'; connect-src 'self'; frame-ancestors 'none'; base-uri 'none'"
    ),
    "Cache-Control": "no-store",  # no image of a participant is kept in the browser's cache
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",  # the URL contains the token
    "X-Content-Type-Options": "nosniff",
}


class Server:
    """Serves `app` under a random token, with the pages' modules and styles under `assets/`.

    Add the routes to `app`, then call `start`.
    """

    def __init__(self, port: int | None = None, preferred_port: int = 0) -> None:
        """Listen on `port`. If it is None, use `preferred_port`, or else any free port."""
        self.app = Flask(__name__, static_folder=None)
        self.app.config["MAX_CONTENT_LENGTH"] = MAX_REQUEST_BYTES
        self.app.before_request(self._check_origin)
        self.app.after_request(_add_headers)
        self.app.add_url_rule("/assets/<name>", view_func=_get_asset)
        self._prefix = f"/{secrets.token_urlsafe(24)}"
        self._dispatcher = DispatcherMiddleware(NotFound(), {self._prefix: self.app})
        with _create_listener(port, preferred_port) as listener:
            self.port: int = listener.getsockname()[1]
            self._server = make_server(
                LOOPBACK_HOST,
                self.port,
                self._handle_request,
                threaded=True,
                request_handler=_SilentHandler,
                fd=listener.fileno(),
            )
        self.address = f"http://{LOOPBACK_HOST}:{self.port}{self._prefix}/"
        self._thread = threading.Thread(target=self._server.serve_forever, args=[0.1], daemon=True)

    def start(self) -> None:
        """Start serving on background threads."""
        self._thread.start()

    def open_browser(self) -> None:
        """Open the page from a thread, because a terminal browser would block."""
        threading.Thread(target=webbrowser.open, args=[self.address], daemon=True).start()

    def wait(self) -> None:
        """Block until Ctrl-C, or until another thread closes the server."""
        with suppress(KeyboardInterrupt):
            while self._thread.is_alive():
                time.sleep(0.2)

    def close(self) -> None:
        """Stop serving."""
        if self._thread.is_alive():
            self._server.shutdown()
            self._thread.join()
        self._server.server_close()

    def _handle_request(self, environ: dict[str, Any], start_response: Any) -> Iterable[bytes]:
        prefix = environ.get("PATH_INFO", "")[: len(self._prefix)]
        if secrets.compare_digest(prefix.encode(), self._prefix.encode()):
            return self._dispatcher(environ, start_response)
        text = "Open the address that mien printed. It changes with every run.\n"
        return Response(text, 403, _HEADERS, "text/plain")(environ, start_response)

    def _check_origin(self) -> None:
        """Reject DNS rebinding (a foreign Host) and cross-site requests (a foreign Origin)."""
        host = request.headers.get("Host")
        if host not in (f"{LOOPBACK_HOST}:{self.port}", f"localhost:{self.port}"):
            abort(403)
        if request.headers.get("Origin") not in (None, f"http://{host}"):
            abort(403)


def render_head(module: str, *styles: str) -> str:
    """Return the HTML that loads a page's `styles` and its entry `module`."""
    links = [f'<link rel="stylesheet" href="assets/{name}">' for name in ("base.css", *styles)]
    return "\n".join([*links, f'<script type="module" src="assets/{module}"></script>'])


def _create_listener(port: int | None, preferred_port: int) -> socket.socket:
    if port is None:
        with suppress(OSError):
            return socket.create_server((LOOPBACK_HOST, preferred_port))
    try:
        return socket.create_server((LOOPBACK_HOST, port or 0))
    except (OSError, OverflowError) as error:
        raise MienError(f"port {port}: is in use or not allowed; choose another") from error


def _get_asset(name: str) -> Response:
    for path in (*ASSET_DIRECTORY.iterdir(), *REPORT_ASSET_DIRECTORY.iterdir()):
        if path.name == name and path.suffix in _MIME_TYPES:
            return send_file(path, _MIME_TYPES[path.suffix])
    abort(404)


def _add_headers(response: Response) -> Response:
    response.headers.update(_HEADERS)
    return response


class _SilentHandler(WSGIRequestHandler):
    """A handler that logs nothing, because each line would contain the token."""

    def log(self, type: str, message: str, *args: object) -> None:
        pass
