"""Clip files: a header that identifies the model, length-prefixed packets, and a CRC-32."""

import struct
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import astuple, dataclass
from pathlib import Path

from mien.appearance.model import DEFAULT_QUALITY, Model
from mien.appearance.packets import FORMAT, Decoder, Encoder, Stream
from mien.appearance.rendering import Painter, TimedParameters
from mien.appearance.tracking import eigentrack, follower, read_size_and_rate
from mien.core.errors import MienError
from mien.core.settings import PathLike, Progress, ignore_progress
from mien.face.detection import limit_opencv_threads
from mien.identity.people import Choice
from mien.io.files import write_file_atomically
from mien.media.containers import MAX_FRAME_PIXELS
from mien.media.writing import write_video

MAGIC = b"MIEN"
HEADER = struct.Struct("<4sB8sHHIB")  # magic, format, the model's fingerprint, then the stream
CHECKSUM = struct.Struct("<I")
LENGTH_CONTINUATION = 255  # a length byte of this value is followed by another
MAX_CLIP_BYTES = 1 << 30
MAX_CLIP_SECONDS = 30 * 24 * 3600


@dataclass
class ClipSummary:
    """The frame counts, duration and size of an encoded clip."""

    frames: int = 0
    found: int = 0  # frames in which the face was found
    seconds: float = 0
    size: int = 0  # bytes

    @property
    def kilobits_per_second(self) -> float:
        """The bit rate, including the header."""
        return 8e-3 * self.size / self.seconds


@dataclass(frozen=True)
class Clip:
    """An encoded video: the model's `fingerprint`, the `stream` settings and the packets."""

    fingerprint: bytes
    stream: Stream
    body: bytes

    @classmethod
    def of(cls, model: Model, stream: Stream, frames: Iterable[TimedParameters]) -> Clip:
        """Encode (time, parameters) pairs."""
        encoder, body = Encoder(model, stream), bytearray()
        for time, parameters in frames:
            packet = encoder.encode(time, parameters)
            quotient, remainder = divmod(len(packet), LENGTH_CONTINUATION)
            body += bytes([LENGTH_CONTINUATION] * quotient + [remainder]) + packet
        return cls(model.fingerprint, stream, bytes(body))

    def frames(self, model: Model) -> Iterator[TimedParameters]:
        """Yield each frame's time and parameters."""
        if model.fingerprint != self.fingerprint:
            fingerprints = f"{self.fingerprint.hex()}, not {model.fingerprint.hex()}"
            raise MienError(f"was encoded with another model: {fingerprints}")
        decoder = Decoder(model, self.stream)
        offset = length = 0
        while offset < len(self.body):
            length += self.body[offset]
            offset += 1
            if self.body[offset - 1] < LENGTH_CONTINUATION:
                time, parameters = decoder.decode(self.body[offset : offset + length])
                if not -1 < time < MAX_CLIP_SECONDS:
                    raise MienError(f"has a frame time of {time} s, outside 0 to 30 days")
                yield time, parameters
                offset, length = offset + length, 0

    def to_bytes(self) -> bytes:
        """Serialize the clip."""
        *stream, version = astuple(self.stream)
        data = HEADER.pack(MAGIC, version, self.fingerprint, *stream) + self.body
        return data + CHECKSUM.pack(zlib.crc32(data))

    @classmethod
    def from_bytes(cls, data: bytes) -> Clip:
        """Parse a clip of this or an earlier format. Raise `MienError` if it is invalid."""
        if not data.startswith(MAGIC):
            raise MienError("is not a clip written by mien encode")
        end = len(data) - CHECKSUM.size
        if end <= HEADER.size or data[end:] != CHECKSUM.pack(zlib.crc32(data[:end])):
            raise MienError("is damaged or truncated: its checksum does not match")
        _, version, fingerprint, width, height, microseconds, quality = HEADER.unpack_from(data)
        if version > FORMAT:
            raise MienError(f"has the newer format {version}; upgrade mien to read it")
        if not 0 < width * height <= MAX_FRAME_PIXELS or not 1000 <= microseconds <= 100e6:
            raise MienError(f"has an invalid header: {width}x{height}, {microseconds} µs per frame")
        stream = Stream(width, height, microseconds, quality, version)
        return cls(fingerprint, stream, data[HEADER.size : end])


def encode(
    video: PathLike,
    model: Model,
    clip: PathLike,
    *,
    quality: int = DEFAULT_QUALITY,
    choice: Choice | None = None,
    overwrite: bool = False,
    progress: Progress = ignore_progress,
) -> ClipSummary:
    """Encode the face in a video as a clip of a few bytes per frame.

    Parameters
    ----------
    video, model, choice, progress
        As in `eigentrack`.
    clip, quality
        The file to write, and its quality from 0 to 100.

    Returns
    -------
    ClipSummary
        `frames`, `found`, `seconds`, `size` in bytes and `kilobits_per_second`.
    """
    summary = ClipSummary()

    def generate_frames() -> Iterator[TimedParameters]:
        tracker = follower(model, choice, thrifty=True)
        for reading in eigentrack(video, model, choice, progress, tracker):
            summary.frames += 1
            summary.found += bool(reading.fit)
            summary.seconds = reading.frame.time + 1 / rate
            yield reading.frame.time, reading.parameters

    with write_file_atomically(Path(clip), overwrite) as temporary_path, limit_opencv_threads():
        size, rate = read_size_and_rate(video)
        stream = Stream(*size, round(1e6 / min(max(rate, 0.01), 1000)), quality)
        data = Clip.of(model, stream, generate_frames()).to_bytes()
        summary.size = temporary_path.write_bytes(data)
    return summary


def decode(
    clip: PathLike,
    model: Model,
    video: PathLike,
    *,
    overwrite: bool = False,
    progress: Progress = ignore_progress,
) -> None:
    """Render a clip over the model's background, at the original size and timestamps.

    Parameters
    ----------
    clip, model, video
        The clip file, the model that encoded it, and the MP4 file to write.
    """

    def generate_frames() -> Iterator[TimedParameters]:
        for time, parameters in parsed.frames(model):
            progress(time, None)
            yield time, parameters

    with write_file_atomically(Path(video), overwrite) as temporary_path, limit_opencv_threads():
        try:
            parsed = Clip.from_bytes(_read_clip_bytes(Path(clip)))
            painter = Painter(model, (parsed.stream.height, parsed.stream.width))
            rate = 1e6 / parsed.stream.frame_microseconds
            write_video(temporary_path, painter.film(generate_frames()), rate, fast=True)
        except MienError as error:
            raise MienError(f"{clip}: {error}") from error


def _read_clip_bytes(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_CLIP_BYTES:
            raise MienError("is larger than the limit of 1 GB")
        return path.read_bytes()
    except OSError as error:
        raise MienError(str(error.strerror).lower()) from error
