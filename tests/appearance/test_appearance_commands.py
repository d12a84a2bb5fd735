import sys
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
from appearance_scenes import read_frames, render_object_frames, write_clip

from mien.cli import main
from mien.media.video import Video
from mien.media.writing import write_video


def test_learn_encode_and_decode_with_mask(run_cli, tmp_path):
    write_clip(tmp_path / "in.mp4", render_object_frames(16, seed=3)[0])
    mask = cv2.circle(np.zeros((240, 320), np.uint8), (160, 120), 45, 255, cv2.FILLED)
    cv2.imwrite(str(tmp_path / "mask.png"), mask)
    commands = (
        "learn in.mp4 -o m.npz --masks .",
        "encode in.mp4 --model m.npz -o clip",
        "decode clip -m m.npz -o out.mp4",
    )
    results = [run_cli(*command.split(), cwd=tmp_path) for command in commands]
    assert [(result.returncode, result.stderr) for result in results] == [(0, "")] * 3
    assert "16 frames, found in 16" in results[1].stdout
    assert len(read_frames(tmp_path / "out.mp4")) == 16
    assert cv2.imread(str(tmp_path / "m.modes.png")).std() > 20


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("learn {clip} -o {model}", 1, "already exists"),
        ("learn {clip} -o m.npz --energy 2", 2, "energy must be"),
        ("stabilize {clip} -o out.avi", 2, "must end in .mp4"),
        ("stabilize {clip} -o {clip} --overwrite", 2, "also an input"),
        ("eigentrack {clip} --model {clip} -o out.csv", 1, "not a mien model"),
        ("decode {clip} --model {model} -o out.mp4", 1, "not a clip"),
        ("animate {clip} --source {model} --target none.npz -o out.mp4", 1, "cannot be read"),
    ],
)
def test_invalid_input_prints_error_and_writes_nothing(
    face_clip, face_model_file, tmp_path, monkeypatch, capsys, command, status, message
):
    arguments = (
        argument.format(clip=face_clip, model=face_model_file) for argument in command.split()
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["mien", *arguments])
    with pytest.raises(SystemExit) as exit_info:
        main()
    assert exit_info.value.code == status
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


AUDIO_FORMATS = [("in.mkv", "aac"), ("in.mkv", "pcm_s16le"), ("in.ts", "mp2")]


@pytest.mark.parametrize(("name", "codec"), AUDIO_FORMATS)
def test_audio_stays_synchronized(tmp_path, name, codec):
    """The timestamps start at 5 s, and a click coincides with frame 10."""
    samples = np.zeros((1, 48_000), np.int16)
    samples[0, 19_200:19_260] = 20_000
    with av.open(tmp_path / name, "w") as source:
        video_stream = source.add_stream("libx264", 25, width=32, height=32)
        audio_stream = source.add_stream(codec, 48_000, layout="mono")
        audio_frame = av.AudioFrame.from_ndarray(samples, layout="mono")
        audio_frame.sample_rate, audio_frame.pts, audio_frame.time_base = (
            48_000,
            240_000,
            Fraction(1, 48_000),
        )
        source.mux(audio_stream.encode(audio_frame) + audio_stream.encode())
        for index in range(25):
            video_frame = av.VideoFrame.from_ndarray(
                np.zeros((32, 32, 3), np.uint8), format="rgb24"
            )
            video_frame.pts = 125 + index
            source.mux(video_stream.encode(video_frame))
        source.mux(video_stream.encode())
    with Video(tmp_path / name) as video:
        frames = ((frame.time, frame.to_rgb()) for frame in video)
        write_video(tmp_path / "out.mp4", frames, 25, audio_source=tmp_path / name)
    with av.open(tmp_path / "out.mp4") as result:
        audio_frame = max(
            result.decode(audio=0), key=lambda audio_frame: audio_frame.to_ndarray().max()
        )
        start = result.start_time / av.time_base
        click = audio_frame.time + audio_frame.to_ndarray()[0].argmax() / 48_000 - start
    assert click == pytest.approx(read_frames(tmp_path / "out.mp4")[10].time, abs=0.005)
