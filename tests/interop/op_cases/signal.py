import io
import wave

import numpy as np

from tests.support.op_cases import COMPLEX, case, floats, ints, refused


def wav(channels, width=2):
    with wave.open(buffer := io.BytesIO(), "wb") as file:
        file.setparams((channels, width, 8000, 0, "NONE", ""))
        file.writeframes(ints(20, channels, dtype="<i2", low=-(2**15), high=2**15).tobytes())
    return buffer.getvalue()


WITH_TAGS = wav(1).replace(b"data", b"LIST\4\0\0\0INFOdata")
RANKS = {"": [6], "2D": [3, 5], "3D": [2, 3, 4]}
AUDIO = floats(700, 2, low=-1, high=1)

CASES = [
    *(
        entry
        for suffix, lengths in RANKS.items()
        for entry in [
            *(
                case(f"{way}{suffix}", floats(2, 3, 4, 6, dtype=t))
                for way in ["FFT", "IFFT"]
                for t in COMPLEX
            ),
            case(f"RFFT{suffix}", floats(2, 3, 4, 6), lengths),
            case(f"RFFT{suffix}", floats(3, 4, 6, dtype=np.float64), lengths, Tcomplex=COMPLEX[1]),
            case(f"IRFFT{suffix}", np.fft.rfftn(floats(*lengths)), lengths),
        ]
    ),
    case("IRFFT", floats(2, 9, dtype=COMPLEX[0]), [8]),
    case("FFT", floats(0, 4, dtype=COMPLEX[0])),
    case("RFFT", floats(0, 8), [8]),
    refused("RFFT", floats(4), [8]),
    *(case("DecodeWav", contents) for contents in [wav(1), wav(2), WITH_TAGS]),
    case("DecodeWav", wav(2), desired_channels=1, desired_samples=30),
    case("DecodeWav", wav(2), desired_channels=3, desired_samples=5),
    *(
        refused("DecodeWav", contents)
        for contents in [b"", wav(1)[:-3], wav(1)[:30], wav(1, width=1)]
    ),
    case("EncodeWav", floats(9, 2, low=-1.2, high=1.2), 16000),
    case("AudioSpectrogram", AUDIO, window_size=100, stride=60),
    case("AudioSpectrogram", AUDIO, window_size=64, stride=99, magnitude_squared=True),
    case("AudioSpectrogram", AUDIO[:9], window_size=64, stride=8),
    case("Mfcc", floats(2, 3, 257, low=0), 16000),
    case(
        "Mfcc",
        floats(1, 2, 65, low=0),
        8000,
        lower_frequency_limit=300.0,
        upper_frequency_limit=3400.0,
        filterbank_channel_count=10,
        dct_coefficient_count=10,
    ),
    case("Mfcc", np.zeros((1, 1, 257), np.float32), 16000),
]
