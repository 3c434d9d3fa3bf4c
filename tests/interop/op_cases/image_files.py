import io

import numpy as np
import tensorflow as tf
from PIL import Image

from tests.support.op_cases import case, ints, refused

PICTURES = [
    Image.fromarray(ints(19, 26, 4, dtype=np.uint8, low=0, high=256, seed=n)) for n in (0, 1)
]


def encoded(mode, kind, **options):
    PICTURES[0].convert(mode).save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


JPEG, PNG, BMP = (encoded("RGB", kind) for kind in ["JPEG", "PNG", "BMP"])
GIF = encoded("RGB", "GIF", save_all=True, append_images=[PICTURES[1].convert("RGB")])
JPEGS = [JPEG, encoded("L", "JPEG"), encoded("RGB", "JPEG", progressive=True, subsampling=0)]
PNGS = [encoded(mode, "PNG") for mode in ["L", "LA", "P", "RGB", "RGBA"]]


def pixels_of(files):
    return [tf.io.decode_png(file).numpy() for file in files.flat]


CASES = [
    *(
        case("EncodePng", ints(*shape, dtype=np.uint8, low=0, high=256)).seen_as(pixels_of)
        for shape in [(5, 4, 1), (5, 4, 2), (2, 5, 4, 3), (5, 4, 4)]
    ),
    *(
        case("EncodeJpeg", ints(19, 21, channels, dtype=np.uint8, low=0, high=256), **options)
        for channels in [1, 3]
        for options in [{}, {"quality": 60, "chroma_downsampling": False, "optimize_size": True}]
    ),
    refused("EncodeJpeg", np.zeros((2, 2, 4), np.uint8)),
    *(case("DecodeJpeg", data, channels=channels) for data in JPEGS for channels in [0, 1, 3]),
    case("DecodeJpeg", JPEG, dct_method="INTEGER_ACCURATE"),
    case("DecodeJpeg", JPEG, fancy_upscaling=False),
    case("DecodeJpeg", PNG, channels=3),
    *(refused("DecodeJpeg", data) for data in [b"", b"text", JPEG[:700], JPEG[:20]]),
    case("DecodeAndCropJpeg", JPEG, [2, 3, 10, 20]),
    refused("DecodeAndCropJpeg", JPEG, [2, 3, 18, 20]),
    case("ExtractJpegShape", JPEG),
    *(case("DecodePng", data, channels=channels) for data in PNGS for channels in [0, 1, 3, 4]),
    case("DecodePng", encoded("1", "PNG"), channels=3),
    case("DecodeJpeg", JPEG[:-2] + b"stray bytes here" + JPEG[-2:]),
    case("DecodePng", PNG, dtype=np.uint16),
    refused("DecodePng", PNG[:200]),
    case("DecodeBmp", BMP),
    *(case("DecodeGif", data) for data in [GIF, PNG]),
    *(
        case("DecodeImage", data, channels=3, dtype=dtype, expand_animations=expand)
        for data in [JPEG, PNG, BMP, GIF]
        for dtype, expand in [(np.uint8, True), (np.float32, False)]
    ),
]
