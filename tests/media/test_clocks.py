"""Frame times are correct when a file's timestamps are missing or wrong."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from recordings import make_gray_frames, write_test_video
from support.factories import exclude_looks

import mien
from mien.demo.scripts import ScriptedEvent, render_script
from mien.media.containers import Clock
from mien.media.image_series import list_numbered_images
from mien.media.sources import open_video
from mien.media.writing import write_playable_copy

TIMES = np.arange(60) / 30
NOD = ScriptedEvent("nod", 0.5, 0.8, 9, 2)


def read_times(path, fps=None):
    with open_video(path, fps=fps) as video:
        return [frame.time for frame in video], video.warnings


@given(st.integers(1, 40), st.integers(1, 12), st.sampled_from([-600, -1.5, 0.4, 5, 600]))
def test_outlier_timestamps_do_not_change_times(first, count, error):
    timestamps = TIMES.copy()
    timestamps[first : first + count] += error
    for is_broadcast in (False, True):
        clock = Clock(0, is_broadcast)
        timed = [
            pair for timestamp in timestamps for pair in clock.add_item(None, timestamp, 1 / 30)
        ]
        assert [time for time, _ in [*timed, *clock.flush_items()]] == pytest.approx(TIMES)


def test_broadcast_discontinuity_is_removed_with_warning(tmp_path):
    path = write_test_video(
        tmp_path / "a.ts", make_gray_frames(np.where(TIMES < 1, TIMES, TIMES + 600))
    )
    times, (warning,) = read_times(path)
    assert times == pytest.approx(TIMES, abs=0.002)
    assert "jumps by 600 s at 1.00 s" in warning


def test_pause_in_matroska_is_preserved(tmp_path):
    paused = np.where(TIMES < 1, TIMES, TIMES + 600)
    times, (warning,) = read_times(write_test_video(tmp_path / "a.mkv", make_gray_frames(paused)))
    assert times == pytest.approx(paused, abs=0.002)
    assert "no frames from 1.00 s to 601.00 s" in warning


def test_stream_without_frame_rate_requires_fps(tmp_path):
    path = write_test_video(tmp_path / "a.h264", make_gray_frames(TIMES))
    path.write_bytes(encode_without_timing(path))
    with pytest.raises(mien.MienError, match=r"does not state its frame rate.*--fps"):
        read_times(path)
    assert read_times(path, fps=30) == (pytest.approx(TIMES), [])


def encode_without_timing(path):
    """Truncate the H.264 SPS before its VUI, as a Raspberry Pi's camera does."""
    content = write_test_video(
        path, make_gray_frames(TIMES), options={"profile": "baseline"}
    ).read_bytes()
    start = content.index(b"\0\0\1\x67") + 4
    end = content.index(b"\0\0\0\1", start)
    bits = "".join(f"{byte:08b}" for byte in content[start:end])
    position = 24  # past the profile and the level
    for field in "ccccfccfff":  # Exp-Golomb codes (c) and flags (f), up to the VUI flag
        zeros = bits.index("1", position) - position
        position += 2 * zeros + 1 if field == "c" else 1
    bits = bits[:position] + "01" + "0" * (-(position + 2) % 8)
    return content.replace(content[start:end], int(bits, 2).to_bytes(len(bits) // 8))


@pytest.fixture(scope="module")
def nod_frames(puppet):
    return list(render_script(puppet, [NOD], TIMES))


def test_fps_overrides_slow_motion_timestamps(nod_frames, tmp_path):
    slowed = [(number / 7.5, rgb) for number, (_, rgb) in enumerate(nod_frames)]
    result = mien.analyze(path := write_test_video(tmp_path / "slow.mp4", slowed), fps=30)
    (nod,) = exclude_looks(result.events)
    assert (nod.onset, nod.duration) == pytest.approx((NOD.onset, NOD.duration), abs=0.1)
    assert result.summary["player_scale"] == pytest.approx(4, rel=0.03)
    write_playable_copy(path, tmp_path / "playable.mp4", fps=30)
    assert read_times(tmp_path / "playable.mp4")[0] == pytest.approx(TIMES, abs=0.002)


def test_implausible_frame_rate_warns(tmp_path):
    path = write_test_video(tmp_path / "a.mp4", make_gray_frames(np.arange(20) / 1000))
    with pytest.warns(mien.MienWarning) as records:
        mien.analyze(path)
    assert "imply 1,000 frames a second" in str(records[0].message)


def write_images(directory, names, images):
    directory.mkdir(exist_ok=True)
    for name, (_, image) in zip(names, images, strict=False):
        (directory / name).write_bytes(cv2.imencode(name[-4:], image)[1])
    return directory


def test_image_directory_is_one_recording(nod_frames, tmp_path):
    names = [f"cam2_{number}_raw.jpg" for number in range(1, 61)] + ["cover.png"]
    bgr = [(time, rgb[..., ::-1]) for time, rgb in nod_frames + nod_frames]
    directory = write_images(tmp_path / "José", names, bgr)
    assert [path.name for path in list_numbered_images(directory)] == names[:-1]
    with pytest.raises(mien.MienError, match=r"no clock.*--fps"):
        mien.analyze(directory)
    (nod,) = exclude_looks(mien.analyze(directory, fps=30).events)
    assert (nod.trial_type, nod.onset) == ("nod", pytest.approx(NOD.onset, abs=0.07))


@pytest.mark.parametrize(
    ("numbers", "frames"),
    [
        ([7, 8, 10, 11], [0, 1, 3, 4]),
        ([10, 20, 30, 40], [0, 1, 2, 3]),
        ([0, 33, 67, 100], [0, 1, 2, 3]),
    ],
)
def test_image_numbers_map_to_frame_indices(numbers, frames, tmp_path):
    write_images(tmp_path, [f"{number}.png" for number in numbers], make_gray_frames(TIMES))
    times, warnings = read_times(tmp_path, fps=10)
    assert times == pytest.approx(np.array(frames) / 10)
    assert bool(warnings) == (frames[-1] == 4)


def test_corrupt_image_is_gap_and_second_series_raises(tmp_path):
    write_images(tmp_path, ["a1.png", "a2.png", "a3.png"], make_gray_frames(TIMES))
    (tmp_path / "a2.png").write_bytes(b"")
    assert read_times(tmp_path, 1) == (
        [0, 2],
        ["images are missing or damaged from 0.00 s to 2.00 s"],
    )
    write_images(tmp_path, ["b1.png", "b2.png"], make_gray_frames(TIMES))
    with pytest.raises(mien.MienError, match="several series"):
        read_times(tmp_path, 1)


@pytest.mark.parametrize("name", ["a.mp4", "a.ts", "a.avi", "a.h264"])
def test_read_frame_at_returns_next_frame(name, tmp_path):
    with open_video(
        write_test_video(tmp_path / name, make_gray_frames(TIMES), options={"g": "10"})
    ) as video:
        assert video.read_frame_at(1.49).to_rgb().mean() == pytest.approx(2 * 45, abs=2.5)


@pytest.mark.filterwarnings("ignore:.*clock jumps")
@pytest.mark.parametrize("name", ["raw_30fps.h264", "clock_jumps.ts"])
def test_real_files_with_invalid_timestamps_give_reference_onsets(name, data):
    reference = exclude_looks(mien.analyze(data / "faults/right_times.mp4").events)
    onsets = [event.onset for event in exclude_looks(mien.analyze(data / "faults" / name).events)]
    assert len(reference.of_kind("blink")) == 4
    assert onsets == pytest.approx([event.onset for event in reference], abs=0.034)
