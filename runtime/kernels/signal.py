"""Fourier transforms, WAV files, spectrograms and cepstral coefficients."""

import struct
from functools import lru_cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fsio.checkpoint.schema.dtypes import Array
from fsio.errors import InvalidArgumentError
from fsio.runtime.core import budgets
from fsio.runtime.core.budgets import reserve
from fsio.runtime.core.registry import op
from fsio.runtime.core.sizes import axis_by_axis, like
from fsio.runtime.kernels.common import (
    COMPLEX64,
    FLOAT32,
    DType,
    integers,
    require,
    round_half_away,
    zeros,
)

_FLOAT64 = np.dtype(np.float64)
_PCM = 1
_FULL_SCALE = 1 << 15
_QUIETEST_BAND = 1e-12


def _register_transforms(rank: int, suffix: str) -> None:
    axes = tuple(range(-rank, 0))

    @op(f"FFT{suffix}", ignore=["Tcomplex"], sizes=like(0))
    def transform(x: Array) -> Array:
        return np.fft.fftn(x, axes=axes) if x.size else x

    @op(f"IFFT{suffix}", ignore=["Tcomplex"], sizes=like(0))
    def transform_back(x: Array) -> Array:
        return np.fft.ifftn(x, axes=axes) if x.size else x

    def check(x: Array, least: list[int]) -> None:
        pairs = zip(x.shape[-rank:], least, strict=True)
        require(all(not size or size >= need for size, need in pairs), "the input is too short")

    @op(f"RFFT{suffix}", ignore=["Treal"], sizes=axis_by_axis)
    def transform_real(x: Array, lengths: Array, *, Tcomplex: DType = COMPLEX64) -> Array:
        sizes = integers(lengths)
        check(x, sizes)
        if not x.size or 0 in sizes:
            return zeros(
                (*x.shape[:-rank], *sizes[:-1], sizes[-1] and sizes[-1] // 2 + 1), Tcomplex
            )
        return np.fft.rfftn(x, sizes, axes).astype(Tcomplex, copy=False)

    @op(f"IRFFT{suffix}", ignore=["Tcomplex"], sizes=axis_by_axis)
    def transform_back_to_real(x: Array, lengths: Array, *, Treal: DType = FLOAT32) -> Array:
        sizes = integers(lengths)
        check(x, [*sizes[:-1], sizes[-1] // 2 + 1])
        if not x.size or 0 in sizes:
            return zeros((*x.shape[:-rank], *sizes), Treal)
        return np.fft.irfftn(x, sizes, axes).astype(Treal, copy=False)


for _rank, _suffix in {1: "", 2: "2D", 3: "3D"}.items():
    _register_transforms(_rank, _suffix)


def _wav_chunks(contents: bytes) -> dict[bytes, bytes]:
    require(contents[:4] == b"RIFF" and contents[8:12] == b"WAVE", "this is not a WAV file")
    chunks: dict[bytes, bytes] = {}
    position = 12
    while position + 8 <= len(contents) and b"data" not in chunks:
        name, size = struct.unpack_from("<4sI", contents, position)
        chunks[name] = contents[position + 8 : position + 8 + size]
        require(len(chunks[name]) == size, "the WAV file is cut short")
        position += 8 + size + size % 2
    return chunks


@op("DecodeWav", outputs=["audio", "sample_rate"])
def _decode_wav(
    contents: Array, *, desired_channels: int = -1, desired_samples: int = -1
) -> tuple[Array, Array]:
    """Missing samples are silent, and missing channels repeat the last one."""
    chunks = _wav_chunks(contents.item())
    if len(chunks.get(b"fmt ", b"")) < 16 or b"data" not in chunks:
        raise InvalidArgumentError("the WAV file lacks its format or its data")
    encoding, channels, rate, _, _, bits = struct.unpack_from("<HHiIHH", chunks[b"fmt "])
    require((encoding, bits) == (_PCM, 16) and channels, "only 16-bit PCM WAV files can be read")
    count = len(chunks[b"data"]) // (2 * channels)
    samples = np.frombuffer(chunks[b"data"], "<i2", count * channels).reshape(count, channels)
    rows = count if desired_samples == -1 else desired_samples
    columns = channels if desired_channels == -1 else desired_channels
    audio = zeros((rows, columns), FLOAT32)
    audio[:count, :channels] = samples[:rows, :columns] / np.float32(_FULL_SCALE)
    audio[:, channels:] = audio[:, channels - 1 : channels]
    return audio, np.array(rate, np.int32)


@op("EncodeWav")
def _encode_wav(audio: Array, sample_rate: Array) -> bytes:
    (_, channels), rate = audio.shape, sample_rate.item()
    require(0 < channels < 1 << 15 and 0 < rate * channels < 1 << 31, "bad channels or sample rate")
    require(audio.size < (1 << 31) - 32, "the audio is too long for a WAV file")
    levels = round_half_away(audio * _FULL_SCALE).clip(-_FULL_SCALE, _FULL_SCALE - 1)
    data = levels.astype("<i2").tobytes()
    layout = struct.pack("<HHIIHH", _PCM, channels, rate, 2 * channels * rate, 2 * channels, 16)
    return _chunk(b"RIFF", b"WAVE" + _chunk(b"fmt ", layout) + _chunk(b"data", data))


def _chunk(name: bytes, body: bytes) -> bytes:
    return name + struct.pack("<I", len(body)) + body


@op("AudioSpectrogram", sized_by_data=False)
def _spectrogram(
    audio: Array, *, window_size: int, stride: int, magnitude_squared: bool = False
) -> Array:
    """Uses a periodic Hann window, padded to a power of two."""
    require(window_size > 1 and stride > 0, "the window or the stride is too small")
    (samples, channels), length = audio.shape, 1 << (window_size - 1).bit_length()
    count = max((samples - window_size) // stride + 1, 0)
    if not count or not channels:
        return zeros((channels, count, length // 2 + 1), FLOAT32)
    reserve((channels, count, length), _FLOAT64)
    frames = sliding_window_view(audio.T, window_size, 1)[:, ::stride]
    magnitudes = np.abs(np.fft.rfft(frames * np.hanning(window_size + 1)[:-1], length))
    return (np.square(magnitudes) if magnitude_squared else magnitudes).astype(np.float32)


def _mel(hertz: Array) -> Array:
    return 1127 * np.log1p(hertz / 700)


@lru_cache(maxsize=4)
def _mel_filters(bins: int, rate: int, bands: int, lowest: float, highest: float) -> Array:
    """Returns triangles that are evenly spaced in mels, a column each. The lowest bin is unused."""
    spacing = rate / 2 / (bins - 1)
    first, last = int(1.5 + lowest / spacing), int(highest / spacing)
    require(last < bins, "the upper frequency limit is beyond the spectrogram")
    bottom, top = _mel(np.array([lowest, highest]))
    peaks, step = np.linspace(bottom, top, bands + 2, retstep=True)
    mels = _mel(np.arange(first, last + 1) * spacing)
    filters = np.zeros((bins, bands))
    filters[first : last + 1] = np.maximum(1 - np.abs(mels[:, None] - peaks[1:-1]) / step, 0)
    return filters


@op("Mfcc", sized_by_data=False)
def _mfcc(
    spectrogram: Array,
    sample_rate: Array,
    *,
    upper_frequency_limit: float = 4000.0,
    lower_frequency_limit: float = 20.0,
    filterbank_channel_count: int = 40,
    dct_coefficient_count: int = 13,
) -> Array:
    (channels, frames, bins), bands = spectrogram.shape, filterbank_channel_count
    require(bins > 1 and sample_rate > 0, "the spectrogram or the sample rate is too small")
    require(0 <= lower_frequency_limit < upper_frequency_limit, "bad frequency limits")
    require(0 < dct_coefficient_count <= bands, "there must be no more coefficients than bands")
    reserve((channels * frames + bins + dct_coefficient_count, bands), _FLOAT64)
    budgets.reserve_work(channels * frames * bands * (bins + dct_coefficient_count))
    limits = (lower_frequency_limit, upper_frequency_limit)
    filters = _mel_filters(bins, sample_rate.item(), bands, *limits)
    energies = np.log(np.maximum(np.sqrt(spectrogram, dtype=float) @ filters, _QUIETEST_BAND))
    angles = np.outer(np.arange(bands) + 0.5, np.arange(dct_coefficient_count)) * np.pi / bands
    return (energies @ np.cos(angles) * np.sqrt(2 / bands)).astype(np.float32)
