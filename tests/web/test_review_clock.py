"""After a seek, Firefox and Chromium show the frame that mien analysed."""

import shutil

import av
import cv2
import numpy as np
import pytest
from support.browser import start_server
from support.firefox import launch_firefox

import mien
from mien.media.sources import open_video

pytest_plugins = ["support.browser"]
pytestmark = pytest.mark.filterwarnings("ignore::mien.MienWarning")
READ_FRAMES_SCRIPT = """async (times) => {
  const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
  for (let count = 0; !window.viewer?.player.hasVideo; count++) {
    if (count > 2000) throw new Error(document.body.innerText);
    await sleep(50);
  }
  const { player } = viewer;
  const images = [];
  for (const time of times) {
    await new Promise((resolve) => {
      player.video.addEventListener("seeked", resolve, { once: true });
      player.show(time);
    });
    await sleep(200);
    const context = new OffscreenCanvas(64, 64).getContext("2d");
    context.drawImage(player.video, 0, 0, 64, 64);
    images.push([...context.getImageData(0, 0, 64, 64).data]);
  }
  return { images, url: player.video.src };
}"""


@pytest.fixture(scope="module")
def firefox_page(tmp_path_factory):
    if not (executable_path := shutil.which("firefox-esr") or shutil.which("firefox")):
        pytest.skip("firefox is not on PATH")
    with launch_firefox(executable_path, tmp_path_factory.mktemp("profile")) as page:
        yield page


def write_moving_bar(path):
    """Write 2 s of H.264 with B-frames, in which a bar moves by its width in each frame."""
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", 30, width=240, height=64)
        for index in range(60):
            rgb = np.full((64, 240, 3), 40, np.uint8)
            rgb[:, 4 * index : 4 * index + 4] = 220
            container.mux(stream.encode(av.VideoFrame.from_ndarray(rgb)))
        container.mux(stream.encode())
    return path


def assert_frames_match(page, video, directory):
    """Assert that the page shows the right frames of `video`, and return the URL that it plays."""
    with open_video(video) as source:
        frames = {frame.time: cv2.resize(frame.to_rgb(), (64, 64)) for frame in source}
    indices = [len(frames) - 3, len(frames) // 3, len(frames) // 2]
    mien.analyze(video).save(directory)
    with start_server(directory) as review:
        page.goto(review.address)
        shown = page.evaluate(READ_FRAMES_SCRIPT, [[*frames][index] for index in indices])
        page.goto("about:blank")
    for index, pixels in zip(indices, shown["images"], strict=True):
        image = np.reshape(pixels, (64, 64, 4))[..., :3]
        errors = [np.mean((image - frame) ** 2) for frame in frames.values()]
        assert errors[index] <= 1.1 * min(errors), (index, np.argmin(errors), shown["url"])
    return shown["url"]


@pytest.mark.parametrize("name", ["bar.mp4", "bar.mkv"])
@pytest.mark.parametrize("page_fixture", ["firefox_page", "page"])
def test_video_is_converted_only_if_a_seek_is_wrong(request, tmp_path, page_fixture, name):
    page, video = request.getfixturevalue(page_fixture), write_moving_bar(tmp_path / name)
    url = assert_frames_match(page, video, tmp_path / "out")
    if (page_fixture, name) != ("firefox_page", "bar.mkv"):
        assert "location=cache" not in url


@pytest.mark.parametrize("name", ["picture_starts_late.ts", "mediarecorder.webm"])
def test_awkward_video_is_in_step_in_firefox(firefox_page, data, tmp_path, name):
    assert_frames_match(firefox_page, data / "faults" / name, tmp_path / "out")
