"""Drive a stock Firefox over WebDriver BiDi. Playwright needs commands that Firefox ESR lacks."""

import json
import re
import subprocess
from contextlib import contextmanager
from itertools import count

from websockets.sync.client import connect

TIMEOUT_SECONDS = 120


class FirefoxPage:
    """One tab, with the `goto` and `evaluate` methods of a Playwright page."""

    def __init__(self, connection):
        self._connection, self._command_ids = connection, count()
        self._send_command("session.new", capabilities={})
        self._context = self._send_command("browsingContext.getTree")["contexts"][0]["context"]

    def goto(self, url):
        self._send_command(
            "browsingContext.navigate", context=self._context, url=url, wait="interactive"
        )

    def evaluate(self, function, argument=None):
        """Call the JavaScript `function` with `argument`, and return its result through JSON."""
        call = f"({function})({json.dumps(argument)})"
        response = self._send_command(
            "script.evaluate",
            expression=f"(async () => JSON.stringify((await {call}) ?? null))()",
            target={"context": self._context},
            awaitPromise=True,
        )
        assert response["type"] == "success", response
        return json.loads(response["result"]["value"])

    def _send_command(self, method, **parameters):
        command = {"id": next(self._command_ids), "method": method, "params": parameters}
        self._connection.send(json.dumps(command))
        response = json.loads(self._connection.recv(TIMEOUT_SECONDS))
        assert response["type"] == "success", response
        return response["result"]


@contextmanager
def launch_firefox(executable_path, profile_directory):
    """Yield the tab of a headless Firefox, which resolves no host names."""
    (profile_directory / "user.js").write_text('user_pref("network.dns.disabled", true);\n')
    command = [executable_path, "--headless", "--no-remote", "--profile", profile_directory]
    command += ["--remote-debugging-port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            matches = (re.search(r"BiDi listening on (ws://\S+)", line) for line in process.stderr)
            with connect(f"{next(filter(None, matches))[1]}/session", proxy=None) as connection:
                yield FirefoxPage(connection)
        finally:
            process.terminate()
