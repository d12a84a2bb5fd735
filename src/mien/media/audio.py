"""Decode audio on the player's clock."""

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer

from mien.core.errors import MienError
from mien.media.containers import LOOKAHEAD, Clock, open_container

SAMPLE_RATE = 16_000  # Hz
SAMPLE_BYTES = np.dtype(np.float32).itemsize
MAX_DRIFT_SECONDS = 0.03  # between the sample count and the timestamps, before it is corrected
MAX_GAP_SECONDS = 6 * 3600  # audio after a longer gap is dropped
MAX_STREAM_DELAY_SECONDS = 30  # a stream this far behind another is padded with silence
POLARITY_SECONDS = 1.0  # the time constant of the covariance that detects an inverted channel
POLARITY_UPDATE_SECONDS, INVERTED_CORRELATION = 0.25, -0.5
DROPOUT_PACKETS = 100  # after more video packets than this with no audio, an audio gap is real


def read_audio_blocks(path: Path, seconds: float = 2.0, mix: bool = True) -> Iterator[np.ndarray]:
    """Yield all audio streams as `float32` at `SAMPLE_RATE`, in blocks of at least `seconds`.

    A block is a mono mix, or without `mix` has shape (channels, samples). Blocks are contiguous
    from time 0, with silence for gaps and corrupt data. Undecodable audio yields nothing.
    """
    if not path.is_file():  # a named pipe can be read only once, by the video decoder
        return
    chunks, sample_count = [], 0
    with ExitStack() as stack, suppress(MienError):
        for chunk in AudioDecoder(open_container(path, stack), mix=mix).read_blocks():
            chunks.append(chunk[0] if mix else chunk)
            sample_count += chunk.shape[1]
            if sample_count >= seconds * SAMPLE_RATE:
                yield np.concatenate(chunks, -1)
                chunks, sample_count = [], 0
    if chunks:
        yield np.concatenate(chunks, -1)


def list_audio_streams(container: InputContainer) -> list[av.AudioStream]:
    """Return the audio streams that FFmpeg has a decoder for."""
    return [stream for stream in container.streams.audio if stream.codec_context is not None]


def read_packets(container: InputContainer) -> Iterator[av.Packet]:
    """Yield the packets of every stream. A truncated file ends without an error."""
    with suppress(av.FFmpegError, OSError, IndexError):
        yield from (packet for packet in container.demux() if packet.size)


class AudioDecoder:
    """Decodes a container's packets into contiguous (channels, samples) `float32` blocks.

    The output is a mono mix of every stream and channel, or with `stereo` the first stream alone.
    Without `mix`, it has the channels of all streams.
    """

    def __init__(
        self,
        container: InputContainer,
        sample_rate: int = SAMPLE_RATE,
        stereo: bool = False,
        mix: bool = True,
    ) -> None:
        self._container, self._sample_rate = container, sample_rate
        self._video = container.streams.best("video")
        self._video_clock = Clock[None].from_container(container)
        self._decoders = []
        for stream in list_audio_streams(container)[: 1 if stereo else None]:
            clock = Clock[av.AudioFrame].from_container(container)
            clock.reference = self._video_clock
            self._decoders.append(StreamDecoder(stream, clock, sample_rate, stereo))
        self._queues = [bytearray() for _ in self._decoders]  # interleaved samples not yet mixed
        self._downmixer = Downmixer(sample_rate) if mix and not stereo else None

    def read_blocks(self) -> Iterator[np.ndarray]:
        """Decode the container to its end."""
        if not self._decoders:
            return
        for packet in read_packets(self._container):
            yield from self.decode_packet(packet)
        deque(self._video_clock.flush_items(), 0)
        yield from self._mix_streams([decoder.flush_blocks() for decoder in self._decoders])
        yield from self._mix_queues(max_delay_seconds=0)

    def decode_packet(self, packet: av.Packet) -> Iterator[np.ndarray]:
        """Take the next `packet` of any stream, and yield the blocks that it completes."""
        is_video = self._video is not None and packet.stream_index == self._video.index
        if is_video and packet.dts is not None and packet.time_base:
            tick = float(packet.time_base)
            timing = packet.dts * tick, (packet.duration or 0) * tick
            deque(self._video_clock.add_item(None, *timing, packet.is_corrupt), 0)
        return self._mix_streams([decoder.decode_packet(packet) for decoder in self._decoders])

    def _mix_streams(self, streams: list[Iterator[np.ndarray]]) -> Iterator[np.ndarray]:
        if len(streams) == 1:
            yield from map(self._mix_channels, streams[0])
            return
        for decoder_blocks, queue in zip(streams, self._queues, strict=True):
            for block in decoder_blocks:
                queue.extend(block.T.tobytes())
                yield from self._mix_queues(MAX_STREAM_DELAY_SECONDS)

    def _mix_queues(self, max_delay_seconds: int) -> Iterator[np.ndarray]:
        """Mix the samples that all streams have decoded, or that are over `max_delay_seconds`."""
        pairs = list(zip(self._queues, self._decoders, strict=True))
        lengths = [len(queue) // (SAMPLE_BYTES * item.channel_count) for queue, item in pairs]
        sample_count = max(min(lengths), max(lengths) - max_delay_seconds * self._sample_rate)
        if not sample_count:
            return
        blocks = []
        for queue, decoder in pairs:
            block = np.zeros((sample_count, decoder.channel_count), np.float32)
            queued = np.frombuffer(queue[: block.nbytes], np.float32).reshape(-1, block.shape[1])
            del queue[: block.nbytes]
            block[: len(queued)] = queued
            decoder.sample_count += sample_count - len(queued)
            blocks.append(block.T)
        yield self._mix_channels(np.concatenate(blocks))

    def _mix_channels(self, samples: np.ndarray) -> np.ndarray:
        return self._downmixer.mix_channels(samples) if self._downmixer else samples


class Downmixer:
    """Sums channels to mono, negating any that is anticorrelated with the loudest.

    A plain sum would cancel a voice on a microphone that is wired with inverted polarity.
    """

    def __init__(self, sample_rate: int) -> None:
        self._sample_rate, self._covariance = sample_rate, np.zeros((0, 0))
        self._weights = np.zeros((1, 0), np.float32)
        self._elapsed_seconds = 0.0  # since `_weights` was updated

    def mix_channels(self, samples: np.ndarray) -> np.ndarray:
        """Return the (1, samples) mix of the next (channels, samples) block."""
        channel_count, sample_count = samples.shape
        if channel_count == 1:
            return samples
        if len(self._covariance) != channel_count:
            self._covariance = np.zeros((channel_count, channel_count))
            self._elapsed_seconds = POLARITY_UPDATE_SECONDS
        self._elapsed_seconds += sample_count / self._sample_rate
        if self._elapsed_seconds >= POLARITY_UPDATE_SECONDS or not self._covariance.any():
            self._update_weights(samples)
        return self._weights @ samples

    def _update_weights(self, samples: np.ndarray) -> None:
        self._covariance *= np.exp(-self._elapsed_seconds / POLARITY_SECONDS)
        self._covariance += samples @ samples.T
        power = self._covariance.diagonal()
        loudest = np.argmax(power >= power.max() / 2)  # the first of a tie, so the sign is stable
        threshold = INVERTED_CORRELATION * np.sqrt(power * power[loudest])
        signs = np.where(self._covariance[loudest] < threshold, -1, 1)
        self._weights = (signs / len(signs) ** 0.5).astype(np.float32)[None]
        self._elapsed_seconds = 0.0


class StreamDecoder:
    """Decodes one audio stream into contiguous blocks of `channel_count` rows, timed by `clock`."""

    def __init__(
        self, stream: av.AudioStream, clock: Clock[av.AudioFrame], sample_rate: int, stereo: bool
    ) -> None:
        self.sample_count = 0  # yielded so far, or replaced with silence by the caller
        self._stream, self._clock = stream, clock
        self._sample_rate, self._stereo = sample_rate, stereo
        self.channel_count = 2 if stereo else max(stream.codec_context.layout.nb_channels, 1)
        self._resampler = av.AudioResampler()
        self._downmixer = Downmixer(sample_rate)
        self._input_format: tuple[str, str, int] | None = None
        # One count per recent audio frame, as a demuxer may delay the last frame before a gap.
        self._video_packet_counts = deque([0], maxlen=LOOKAHEAD)

    def flush_blocks(self) -> Iterator[np.ndarray]:
        """Yield the blocks that are still buffered."""
        for time, frame in self._clock.flush_items():
            yield from self._align_samples(time, frame)

    def decode_packet(self, packet: av.Packet) -> Iterator[np.ndarray]:
        """Take the next `packet` of any stream, and yield the blocks that it completes."""
        if isinstance(packet.stream, av.VideoStream):
            self._video_packet_counts[-1] += 1
        if packet.stream_index != self._stream.index:
            return
        try:
            frames = self._stream.decode(packet)
        except av.FFmpegError:
            return
        for frame in frames:
            follows_loss = max(self._video_packet_counts) > DROPOUT_PACKETS
            self._video_packet_counts.append(0)
            duration = frame.samples / max(frame.sample_rate, 1)
            for time, timed_frame in self._clock.add_item(
                frame, frame.time, duration, follows_loss
            ):
                yield from self._align_samples(time, timed_frame)

    def _align_samples(self, time: float, frame: av.AudioFrame) -> Iterator[np.ndarray]:
        """Yield the samples of `frame` at `time`: pad a gap with silence, or trim an overlap."""
        gap = round(time * self._sample_rate) - self.sample_count
        if self.sample_count and abs(gap) < MAX_DRIFT_SECONDS * self._sample_rate:
            gap = 0
        if gap > MAX_GAP_SECONDS * self._sample_rate:
            return
        for samples in self._resample_frame(frame):
            while gap > 0:
                silence = np.zeros((len(samples), min(gap, self._sample_rate)), np.float32)
                gap -= silence.shape[1]
                self.sample_count += silence.shape[1]
                yield silence
            trimmed = samples[:, -gap:]
            gap = min(gap + samples.shape[1], 0)
            if trimmed.size:
                self.sample_count += trimmed.shape[1]
                yield trimmed

    def _resample_frame(self, frame: av.AudioFrame) -> list[np.ndarray]:
        # Broadcasts change their channel layout midway, and a resampler accepts only one format.
        input_format = frame.format.name, frame.layout.name, frame.sample_rate
        frame.pts = None
        try:
            if input_format != self._input_format:
                self._input_format = input_format
                # FFmpeg's own downmix would drop a microphone on the LFE channel.
                layout = "stereo" if self._stereo else None
                self._resampler = av.AudioResampler("flt", layout, self._sample_rate)
            arrays = [
                resampled.to_ndarray().reshape(-1, resampled.layout.nb_channels).T
                for resampled in self._resampler.resample(frame)
            ]
        except av.FFmpegError, ValueError:
            self._input_format = None
            return []
        if frame.format.name.startswith(("flt", "dbl")):  # corrupt floats can be NaN or huge
            arrays = [np.fmin(np.fmax(array, -1), 1) for array in arrays]
        return [self._match_channel_count(array) for array in arrays]

    def _match_channel_count(self, samples: np.ndarray) -> np.ndarray:
        """Return `samples`, or after a change of layout their mix in every channel."""
        if len(samples) == self.channel_count:
            return samples
        mix = self._downmixer.mix_channels(samples) / self.channel_count**0.5
        return mix.repeat(self.channel_count, 0)
