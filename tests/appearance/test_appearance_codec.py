import zlib
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from appearance_scenes import compute_difference, read_frames, track_images
from hypothesis import given
from hypothesis import strategies as st
from support.factories import exclude_looks

import mien
from mien.appearance import (
    Clip,
    Decoder,
    Encoder,
    Model,
    Painter,
    Stream,
    decode,
    eigentrack,
    encode,
)
from mien.appearance.packets import UNARY_LIMIT, ContextModel, RangeCoder

FORMAT_1_DIRECTORY = Path(__file__).parent / "format_1"
STREAM = Stream(256, 224, 40_000)


@pytest.fixture(scope="module")
def timed_parameters(face_clip, face_model):
    return [
        (reading.frame.time, reading.parameters) for reading in eigentrack(face_clip, face_model)
    ]


@pytest.fixture(scope="module")
def clip_bytes(face_model, timed_parameters):
    return Clip.of(face_model, STREAM, timed_parameters[:20]).to_bytes()


NUMBERS = st.lists(st.integers(-3, 3) | st.integers(-(10**9), 10**9), max_size=30)


@given(st.lists(NUMBERS, max_size=6))
def test_range_coder_round_trips_integers(packets):
    encoder_contexts, decoder_contexts = (
        ContextModel(2 * UNARY_LIMIT),
        ContextModel(2 * UNARY_LIMIT),
    )
    for numbers in packets:
        groups = [index % 2 for index in range(len(numbers))]
        writer = RangeCoder(encoder_contexts)
        assert list(map(writer.code_integer, groups, numbers, strict=True)) == numbers
        reader = RangeCoder(decoder_contexts, writer.finish_packet())
        assert [reader.code_integer(group, 0) for group in groups] == numbers


def test_packets_decode_incrementally_and_quality_reduces_error(face_model, timed_parameters):
    painter, results = Painter(face_model, (224, 256)), []
    for quality in (40, 90):
        stream = replace(STREAM, quality=quality)
        encoder, decoder = Encoder(face_model, stream), Decoder(face_model, stream)
        size, errors = 0, []
        for time, sent in timed_parameters[:50]:
            size += len(packet := encoder.encode(time, sent))
            _, received = decoder.decode(packet)
            errors.append(compute_difference(painter.paint(received), painter.paint(sent)).mean())
        results.append((size / 50, np.mean(errors)))
    (low_size, low_error), (high_size, high_error) = results
    assert low_size < high_size < 20 and high_error < low_error / 2 and high_error < 0.6


@given(st.lists(st.tuples(st.floats(0.001, 100), st.integers(0, 3)), min_size=1, max_size=12))
def test_irregular_times_absences_and_repeats_round_trip(face_model, timed_parameters, frames):
    times = np.cumsum([gap for gap, _ in frames]).tolist()
    sent = [timed_parameters[30 + 5 * index][1] if index else None for _, index in frames]
    data = Clip.of(face_model, STREAM, zip(times, sent, strict=True)).to_bytes()
    received_times, received = zip(*Clip.from_bytes(data).frames(face_model), strict=True)
    assert received_times == pytest.approx(times, abs=0.00051)
    assert [parameters is None for parameters in received] == [
        parameters is None for parameters in sent
    ]
    assert [a is b for a, b in pairwise(received)] == [a is b for a, b in pairwise(sent)]


def test_thrifty_tracker_reuses_fit_until_blink(face_model, face_frames):
    readings = track_images(face_model, [face_frames[0]] * 20 + [face_frames[15]], thrifty=True)
    assert len({reading.parameters for reading in readings[:20]}) <= 4
    assert readings[20].parameters is not readings[19].parameters


def test_decoded_clip_preserves_events(face_clip, face_model, face_model_file, tmp_path):
    summary, output = encode(face_clip, face_model, tmp_path / "clip"), tmp_path / "out.mp4"
    decode(tmp_path / "clip", Model.load(face_model_file), output)
    assert (summary.frames, summary.found) == (100, 100) and summary.kilobits_per_second < 3
    before, after = (mien.analyze(path) for path in (face_clip, output))
    assert np.abs(after.tracks.pose - before.tracks.pose).mean() < 1
    for result in (before, after):  # the single slow shake cycle is a borderline event
        kinds = [event.trial_type for event in exclude_looks(result.events)]
        assert [kind for kind in kinds if kind != "shake"] == ["blink", "nod", "blink"]
    for original, decoded in zip(read_frames(face_clip), read_frames(output), strict=True):
        assert decoded.time == pytest.approx(original.time, abs=0.001)
        # Compare only the face: the puppet warps its background, and the decoder does not.
        assert compute_difference(decoded.to_rgb(), original.to_rgb())[60:170, 90:165].mean() < 6


def test_wrong_model_is_rejected(clip_bytes, object_model, tmp_path):
    (tmp_path / "clip").write_bytes(clip_bytes)
    with pytest.raises(mien.MienError, match="another model"):
        decode(tmp_path / "clip", object_model, tmp_path / "out.mp4")
    assert [path.name for path in tmp_path.iterdir()] == ["clip"]


@given(st.data())
def test_truncation_and_corruption_are_detected(clip_bytes, data):
    assert Clip.from_bytes(clip_bytes).to_bytes() == clip_bytes
    index = data.draw(st.integers(0, len(clip_bytes) - 1))
    flipped = bytearray(clip_bytes)
    flipped[index] ^= data.draw(st.integers(1, 255))
    for corrupted in (clip_bytes[:index], bytes(flipped)):
        with pytest.raises(mien.MienError, match=r"damaged|not a clip"):
            Clip.from_bytes(corrupted)


@given(st.binary(min_size=1, max_size=200))
def test_arbitrary_packets_render_or_raise(face_model, clip_bytes, suffix):
    """The 20 valid packets before `suffix` must always render."""
    clip, painter = Clip.from_bytes(clip_bytes), Painter(face_model, (56, 64))
    shapes = []
    with suppress(mien.MienError):
        for _, parameters in replace(clip, body=clip.body + suffix).frames(face_model):
            shapes.append(painter.paint(parameters).shape)
    assert len(shapes) >= 20 and set(shapes) == {(56, 64, 3)}


def test_newer_format_requests_upgrade(clip_bytes):
    newer = clip_bytes[:4] + b"\3" + clip_bytes[5:-4]
    with pytest.raises(mien.MienError, match="upgrade"):
        Clip.from_bytes(newer + zlib.crc32(newer).to_bytes(4, "little"))


def test_format_1_clip_decodes_to_expected_images():
    model, expected = (
        Model.load(FORMAT_1_DIRECTORY / "model.npz"),
        np.load(FORMAT_1_DIRECTORY / "pictures.npz")["pictures"],
    )
    clip = Clip.from_bytes((FORMAT_1_DIRECTORY / "clip.mien").read_bytes())
    frames = Painter(model, (clip.stream.height, clip.stream.width)).film(clip.frames(model))
    images = np.array([image for _, image in frames])[::45]
    assert compute_difference(images, expected).mean() < 0.2


def test_format_1_model_fits_its_face():
    model, image = (
        Model.load(FORMAT_1_DIRECTORY / "model.npz"),
        np.load(FORMAT_1_DIRECTORY / "pictures.npz")["pictures"][0],
    )
    fit = track_images(model, [image] * 3)[-1].fit
    assert fit.agreement > 0.9 and fit.errors[0] < 0.05
