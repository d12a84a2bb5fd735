"""Drive mien's pages in a real Chromium.

Test modules import this module before they load it as a plugin, hence PYTEST_DONT_REWRITE.
"""

import shutil
from operator import attrgetter

import av
import numpy as np
import pytest
from playwright.sync_api import expect
from support import factories

import mien

SPECIAL_NAME = "=<img src=x onerror=alert(1)>'\"#?%d кивок"
SPECIAL_LABEL = '=</script><img src=x onerror=alert(1)>"кивок"'
TIMEOUT_MILLISECONDS = 60_000  # generous, because no test asserts on a duration
_LOCAL_URL_PREFIXES = "file:", "blob:", "data:", "http://127.0.0.1:"
_POSITION_SCRIPT = """([time, label, faceId]) => {
  const { timeline } = viewer;
  timeline.arrange();
  const lane = timeline.lanes.find((item) => item.faceId === faceId);
  const row = lane.rows.find((item) => item.label.name === label)
    ?? { top: lane.top, height: 20 };
  const corner = timeline.canvas.getBoundingClientRect();
  return [corner.left + timeline.axis.x(time), corner.top + row.top + row.height / 2];
}"""


@pytest.fixture
def page(browser):
    """A tab. The test fails if any tab throws, opens a dialog, or makes an external request."""
    errors = []

    def record_external_request(request):
        if not request.url.startswith(_LOCAL_URL_PREFIXES):
            errors.append(request.url)

    with browser.new_context(viewport={"width": 1366, "height": 768}) as context:
        context.set_default_timeout(TIMEOUT_MILLISECONDS)
        context.on("weberror", lambda error: errors.append(error.error.stack))
        context.on("dialog", lambda dialog: (errors.append(dialog.message), dialog.dismiss()))
        context.on("request", record_external_request)
        yield context.new_page()
    assert errors == []


def write_clip(path, codec="libx264", start=0):
    """Write 5 s of video in which each frame's gray level is its index."""
    container_format = "matroska" if path.suffix == ".mkv" else "mp4"
    options = {"crf": "1"} if codec == "libx264" else {}
    with path.open("wb") as file, av.open(file, "w", container_format) as container:
        stream = container.add_stream(codec, 30, options, width=256, height=224)
        for index in range(150):
            frame = av.VideoFrame.from_ndarray(np.full((224, 256, 3), index, np.uint8))
            frame.pts = start + index
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def wait_until(page, condition):
    """Wait for a JavaScript expression. Playwright's waits need `eval`, which the CSP blocks."""
    for _ in range(TIMEOUT_MILLISECONDS // 50):
        try:
            if page.evaluate(f"() => Boolean(window.viewer && ({condition}))"):
                return
        except Exception as error:
            if "context was destroyed" not in str(error):  # raised while the page reloads
                raise
        page.wait_for_timeout(50)
    raise TimeoutError(condition)


def open_page(page, address, condition="viewer.player.hasVideo"):
    page.goto(address)
    wait_until(page, condition)


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def seek_to(page, time):
    page.evaluate("(time) => viewer.player.show(time)", time)


def get_timeline_position(page, time, label=None, face_id=0):
    """Return the (x, y) of `time` in the row of `label`, or else in the header of the lane."""
    return page.evaluate(_POSITION_SCRIPT, [time, label, face_id])


def drag_mouse(page, start, end):
    page.mouse.move(*start)
    page.mouse.down()
    page.mouse.move(*end, steps=3)
    page.mouse.up()


def read_gray_level(page, time):
    """Return the gray level that the video shows at `time`."""
    seek_to(page, time)
    wait_until(page, "!viewer.player.video.seeking")
    box = page.locator("#video").bounding_box()
    region = {"x": box["x"] + box["width"] - 10, "y": box["y"] + 10, "width": 2, "height": 2}
    packet = av.Packet(page.screenshot(clip=region))
    return av.CodecContext.create("png", "r").decode(packet)[0].to_ndarray(format="rgb24").mean()


@pytest.fixture
def directory(tmp_path, build_shared_directory):
    """A writable result directory in a study, whose input is `tmp_path / "talk.mp4"`."""

    def write_study(root):
        factories.make_analysis(write_clip(root / "talk.mp4")).save(root / "study/talk")

    shutil.copytree(build_shared_directory("review", write_study), tmp_path, dirs_exist_ok=True)
    return tmp_path / "study/talk"


@pytest.fixture
def review_page(page, directory):
    """The review page for `directory`."""
    with start_server(directory) as review:
        open_page(page, review.address)
        yield page


def start_server(directory, coder=None):
    return mien.review(directory, coder, open_browser=False, wait=False)


def wait_until_saved(page):
    expect(page.locator("#status")).to_have_text("All edits saved")


def read_saved_events(page, directory, coder=None):
    """Return the events on disk, once the page says that they are saved."""
    wait_until_saved(page)
    result = mien.load(directory)
    events = result.coders[coder].events if coder else result.events + result.rejected
    return [*map(attrgetter("onset", "duration", "trial_type", "face_id", "review"), events)]


def type_label(page, key, label):
    press_keys(page, key)
    page.keyboard.type(f"{label}\n")
