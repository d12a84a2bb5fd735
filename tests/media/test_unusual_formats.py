"""Raw DV has its true frame rate, and frames with an unusual colour matrix convert."""

import av
import numpy as np
import pytest

from mien.media.video import Video


def write_gray_video(path, codec, **attributes):
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, rate=25, width=720, height=576, pix_fmt="yuv420p")
        for name, value in attributes.items():
            setattr(stream.codec_context, name, value)
        frame = av.VideoFrame.from_ndarray(np.full((576, 720, 3), 100, np.uint8), format="rgb24")
        for index in range(3):
            frame.pts = index
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def test_raw_dv_has_the_frame_rate_of_its_codec(tmp_path):
    with Video(write_gray_video(tmp_path / "v.dv", "dvvideo")) as video:
        assert video.frame_rate == 25
        assert [frame.time for frame in video] == pytest.approx([0, 0.04, 0.08])


@pytest.mark.parametrize("colorspace", [8, 10])  # YCgCo, and BT.2020 with constant luminance
def test_unsupported_color_matrix_converts(tmp_path, colorspace):
    with Video(write_gray_video(tmp_path / "v.mkv", "ffv1", colorspace=colorspace)) as video:
        assert video.read_frame_at(0).to_rgb().mean() == pytest.approx(100, abs=3)
