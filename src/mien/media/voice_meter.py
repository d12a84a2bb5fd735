"""Measure the loudness, voicing, speech probability and timbre of decoded audio."""

from collections.abc import Iterable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mien.media.audio import SAMPLE_RATE, Downmixer
from mien.media.voice_activity import CHUNK_SAMPLES, VoiceActivityDetector

HOP, WINDOW, FFT_SIZE = 320, 640, 1024  # samples: 50 measurements per second, each of 40 ms
SPEECH_HERTZ = 150, 4000  # the band for voicing
VOWEL_HERTZ = 500, 3500  # the band for loudness, whose energy rises as the mouth opens
PITCH_HERTZ = 70, 450
SILENCE_DECIBELS = -100.0
MIN_PEAK_DECIBELS = -85.0  # a stream that never exceeds this was recorded without a microphone
CURVE_NAMES = "loudness", "voicing", "speech_probability"
MEL_HERTZ, MEL_BAND_COUNT, CEPSTRUM_SIZE = (60, 7600), 40, 30
POOLED_HOPS = 10  # a cepstrum is the mean of 0.2 s: it describes the speaker, not the phonemes

_TAPER = np.hanning(WINDOW).astype(np.float32)
_HERTZ = np.fft.rfftfreq(FFT_SIZE, 1 / SAMPLE_RATE)
_SPEECH_MASK, _VOWEL_MASK = (
    (np.clip(_HERTZ, *band) == _HERTZ).astype(np.float32) for band in (SPEECH_HERTZ, VOWEL_HERTZ)
)
_PITCH_LAGS = slice(SAMPLE_RATE // PITCH_HERTZ[1], SAMPLE_RATE // PITCH_HERTZ[0])
_TAPER_AUTOCORRELATION = np.correlate(_TAPER, _TAPER, "full")[WINDOW - 1 :] / (_TAPER @ _TAPER)

_MIN_MEL, _MAX_MEL = np.log1p(np.divide(MEL_HERTZ, 700))
_MEL_EDGES = np.linspace(_MIN_MEL, _MAX_MEL, MEL_BAND_COUNT + 2)
_MEL_OFFSETS = (np.log1p(_HERTZ / 700)[:, None] - _MEL_EDGES[1:-1]) / np.diff(_MEL_EDGES[:2])
_MEL_FILTERS = (1 - np.abs(_MEL_OFFSETS)).clip(0).astype(np.float32)
_DCT_PHASES = np.outer(np.arange(MEL_BAND_COUNT) + 0.5, np.arange(1, CEPSTRUM_SIZE + 1))
_DCT = (np.cos(np.pi * _DCT_PHASES / MEL_BAND_COUNT) / MEL_BAND_COUNT**0.5).astype(np.float32)


class VoiceMeter:
    """Measures audio every 20 ms, from contiguous blocks that start at 0 s.

    With `measure_speakers`, it also keeps what `sample_speaker_features` returns.
    """

    def __init__(self, measure_speakers: bool = False) -> None:
        self.has_audio = False
        self._measure_speakers = measure_speakers
        self._downmixer, self._activity_detector = Downmixer(SAMPLE_RATE), VoiceActivityDetector()
        self._buffer: np.ndarray | None = None  # (channels, samples) of incomplete windows
        self._measurements, self._probabilities = _GrowingArray(), _GrowingArray()
        self._cepstra, self._channel_levels = _GrowingArray(), _GrowingArray()

    def add_blocks(self, blocks: Iterable[np.ndarray]) -> VoiceMeter:
        """Add mono or (channels, samples) `blocks` of values from -1 to 1, at `SAMPLE_RATE`."""
        for block in blocks:
            channels = np.atleast_2d(np.nan_to_num(block).clip(-4, 4).astype(np.float32))
            mix = self._downmixer.mix_channels(channels)
            self._probabilities.append_rows(self._activity_detector.process_samples(mix[0]))
            channels = np.concatenate([mix, channels]) if len(channels) > 1 else mix
            if self._buffer is None:  # centers the first window on time 0
                self._buffer = np.zeros((len(channels), WINDOW // 2), np.float32)
            samples = np.concatenate([self._buffer, channels], 1)
            window_count = max((samples.shape[1] - WINDOW) // HOP + 1, 0)
            self._buffer = samples[:, window_count * HOP :]
            if window_count:
                self._measure_windows(sliding_window_view(samples, WINDOW, 1)[:, ::HOP])
        return self

    def sample_curves(self, time: np.ndarray) -> dict[str, np.ndarray]:
        """Return `loudness` in dBFS, `voicing` and `speech_probability` at each `time` in seconds.

        All are NaN if there is no audio, and more than 0.25 s past its end.
        """
        values = np.full((len(CURVE_NAMES), len(time)), np.nan, np.float32)
        if self.has_audio:
            indices = np.rint(time * SAMPLE_RATE / HOP).astype(int)
            values[:2] = self._measurements.rows.take(indices, 0, mode="clip").T
            if len(self._probabilities.rows):
                chunk_indices = (time * SAMPLE_RATE / CHUNK_SAMPLES).astype(int)
                values[2] = self._probabilities.rows.take(chunk_indices, mode="clip")
            values[:, indices > len(self._measurements.rows) + SAMPLE_RATE / HOP / 4] = np.nan
        return dict(zip(CURVE_NAMES, values, strict=True))

    def sample_speaker_features(self, time: np.ndarray) -> dict[str, np.ndarray]:
        """Return `Tracks.speaker_features` for rows at `time` in seconds."""
        indices = np.rint(time * SAMPLE_RATE / HOP).astype(int)
        weights = (self._measurements.rows[:, 1:] ** 2 + 1e-3).astype(np.float32)
        starts = np.arange(0, len(weights), POOLED_HOPS)
        cepstra = np.add.reduceat(self._cepstra.rows * weights, starts)
        cepstra = (cepstra / np.add.reduceat(weights, starts)).astype(np.float16)
        features = {"cepstrum": cepstra.take(indices // POOLED_HOPS, 0, mode="clip")}
        if len(self._channel_levels.rows):
            features["channel_levels"] = self._channel_levels.rows.take(indices, 0, mode="clip")
        return features

    def _measure_windows(self, windows: np.ndarray) -> None:
        """Measure (rows, windows, `WINDOW`) samples. Row 0 is the mix of any other rows."""
        spectra = np.fft.rfft(windows[0] * _TAPER, FFT_SIZE)
        power = (spectra.real**2 + spectra.imag**2) / (_TAPER @ _TAPER)
        silence = 10 ** (SILENCE_DECIBELS / 10)
        loudness = 10 * np.log10(2 * power @ _VOWEL_MASK / FFT_SIZE + silence)
        autocorrelation = np.fft.irfft(power * _SPEECH_MASK, FFT_SIZE)
        peaks = (autocorrelation[:, _PITCH_LAGS] / _TAPER_AUTOCORRELATION[_PITCH_LAGS]).max(1)
        voicing = (peaks / (autocorrelation[:, 0] + silence)).clip(0, 1)
        self._measurements.append_rows(np.column_stack([loudness, voicing]))
        self.has_audio |= bool(loudness.max() > MIN_PEAK_DECIBELS)
        if not self._measure_speakers:
            return
        cepstra = np.log(power @ _MEL_FILTERS + silence) @ _DCT
        self._cepstra.append_rows(cepstra.astype(np.float16))
        if len(windows) > 1:
            emphasized = np.diff(windows[1:, :, HOP // 2 : -HOP // 2])  # attenuates mains hum
            levels = 10 * np.log10(np.vecdot(emphasized, emphasized) / HOP + silence)
            self._channel_levels.append_rows(levels.T.astype(np.float16))


class _GrowingArray:
    """An array to which rows are appended in amortized constant time."""

    def __init__(self) -> None:
        self.rows = self._storage = np.empty(0)

    def append_rows(self, rows: np.ndarray) -> None:
        start, stop = len(self.rows), len(self.rows) + len(rows)
        if stop > len(self._storage):
            self._storage = np.empty((2 * stop, *rows.shape[1:]), rows.dtype)
            if start:
                self._storage[:start] = self.rows
        self._storage[start:stop] = rows
        self.rows = self._storage[:stop]
