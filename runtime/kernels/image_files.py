"""JPEG, PNG, GIF and BMP files, which serving models take and give in place of pixels.

Like TensorFlow, every decoder goes by a file's contents and not by the format in its own name.
"""

import io
import math
from typing import Literal

import numpy as np

from fsio.checkpoint.schema.dtypes import Array
from fsio.errors import Error, InvalidArgumentError, UnimplementedError
from fsio.runtime.core.budgets import reserve
from fsio.runtime.core.registry import op
from fsio.runtime.kernels.common import (
    INT32,
    DType,
    integers,
    library,
    require,
    reserve_objects,
    strings,
)

Channels = Literal[0, 1, 3, 4]
DctMethod = Literal["", "INTEGER_FAST", "INTEGER_ACCURATE"]

_UINT8 = np.dtype(np.uint8)
_JPEG, _PNG, _GIF = b"\xff\xd8\xff", b"\x89PNG", b"GIF8"
_START_OF_SCAN, _END_OF_IMAGE = b"\xff\xda", b"\xff\xd9"
_PNG_BIT_DEPTH = 24
_GREY_WEIGHTS = np.array([9797, 19234, 3737])  # libpng's, out of 32768.


def _jpeg_header(data: bytes) -> tuple[int, int, int]:
    """Returns the height, the width and the number of channels."""
    try:
        height, width, colours, _ = library("simplejpeg", "images").decode_jpeg_header(
            data, strict=False
        )
    except (KeyError, ValueError) as error:
        raise InvalidArgumentError("the JPEG file's header is not valid") from error
    return height, width, {"Gray": 1, "CMYK": 4, "YCCK": 4}.get(colours, 3)


def _jpeg(data: bytes, channels: int, method: DctMethod = "", smooth: bool = True) -> Array:
    """simplejpeg offers the fast transform that is TensorFlow's default; Pillow does not."""
    height, width, own_channels = _jpeg_header(data)
    require(channels != 4, "a JPEG file has no alpha channel")
    if own_channels == 4:
        raise UnimplementedError("JPEG files in CMYK are not supported")
    reserve((height, width, 3), _UINT8)
    require(_END_OF_IMAGE in data.rpartition(_START_OF_SCAN)[2], "the JPEG file is cut short")
    simplejpeg = library("simplejpeg", "images")
    try:
        image: Array = simplejpeg.decode_jpeg(
            data,
            "GRAY" if (channels or own_channels) == 1 else "RGB",
            fastdct=method != "INTEGER_ACCURATE",
            fastupsample=not smooth,
            strict=False,  # Cameras write harmless oddities, which TensorFlow lets pass.
        )
    except ValueError as error:
        raise InvalidArgumentError(f"the JPEG file is not valid: {error}") from error
    return image


def _frames(data: bytes, every_frame: bool) -> tuple[Array, int]:
    """Returns the frames of a lossless file as RGBA, and how many channels the file has."""
    pillow = library("PIL.Image", "images")
    try:
        with pillow.open(io.BytesIO(data), formats=["PNG", "GIF", "BMP"]) as image:
            count = image.n_frames if every_frame and image.format == "GIF" else 1
            alpha = image.format != "GIF" and image.has_transparency_data
            channels = alpha + (
                1 if image.mode in ("1", "L", "LA") and image.format != "GIF" else 3
            )
            frames = []
            for number in range(count):
                image.seek(number)
                reserve((count, image.height, image.width, 4), _UINT8)
                frames.append(np.asarray(image.convert("RGBA")))
    except Error:
        raise
    except Exception as error:  # Pillow's parsers fail in many ways.
        raise InvalidArgumentError(f"not a valid JPEG, PNG, GIF or BMP file: {error}") from error
    return np.stack(frames), channels


def _lossless(data: bytes, channels: int, every_frame: bool) -> Array:
    if data.startswith(_PNG) and data[_PNG_BIT_DEPTH : _PNG_BIT_DEPTH + 1] == b"\x10":
        raise UnimplementedError("PNG files with 16 bits per channel are not supported")
    rgba, own_channels = _frames(data, every_frame)
    if channels == 1:
        return (rgba[..., :3] @ _GREY_WEIGHTS >> 15).astype(np.uint8)[..., None]
    return (
        rgba[..., ::3] if (channels or own_channels) == 2 else rgba[..., : channels or own_channels]
    )


def _as_type(image: Array, dtype: DType) -> Array:
    if dtype.kind == "f":
        return image * np.float32(1 / 255)
    return image * np.uint16(257) if dtype == np.uint16 else image


@op("DecodeImage")
def _decode_image(
    contents: Array,
    *,
    channels: Channels = 0,
    dtype: DType = _UINT8,
    expand_animations: bool = True,
) -> Array:
    data = contents.item()
    if data.startswith(_JPEG):
        return _as_type(_jpeg(data, channels), dtype)
    animated = expand_animations and data.startswith(_GIF)
    frames = _as_type(_lossless(data, channels, animated), dtype)
    return frames if animated else frames[0]


@op("DecodePng", "DecodeBmp")
def _decode_still(contents: Array, *, channels: Channels = 0, dtype: DType = _UINT8) -> Array:
    return _decode_image(contents, channels=channels, dtype=dtype, expand_animations=False)


@op("DecodeGif")
def _decode_animation(contents: Array) -> Array:
    frames = _decode_image(contents, channels=3)
    return frames if frames.ndim == 4 else frames[None]


@op("DecodeJpeg", "DecodeAndCropJpeg", ignore=["acceptable_fraction"])
def _decode_jpeg(
    contents: Array,
    window: Array | None = None,
    *,
    channels: Channels = 0,
    ratio: Literal[1] = 1,
    fancy_upscaling: bool = True,
    try_recover_truncated: Literal[False] = False,
    dct_method: DctMethod = "",
) -> Array:
    if contents.item().startswith(_JPEG):
        image = _jpeg(contents.item(), channels, dct_method, fancy_upscaling)
    else:
        image = _decode_still(contents, channels=channels)
    if window is None:
        return image
    top, left, height, width = integers(window)
    part = image[top : top + height, left : left + width]
    require(min(top, left) >= 0 and part.shape[:2] == (height, width), "the crop is off the image")
    return part


@op("ExtractJpegShape")
def _jpeg_shape(contents: Array, *, output_type: DType = INT32) -> Array:
    return np.array(_jpeg_header(contents.item()), output_type)


def _encoded(pixels: Array, kind: str, **options: object) -> bytes:
    require(pixels.ndim == 3 and pixels.size, "an image needs a height, a width and channels")
    require(pixels.shape[2] <= 4, "an image has at most four channels")
    if pixels.dtype != _UINT8:
        raise UnimplementedError("only images with 8 bits per channel can be encoded")
    image = library("PIL.Image", "images").fromarray(
        pixels[..., 0] if pixels.shape[2] == 1 else pixels
    )
    try:
        image.save(buffer := io.BytesIO(), kind, **options)
    except OSError as error:
        raise InvalidArgumentError(f"the image cannot be a {kind} file: {error}") from error
    return buffer.getvalue()


@op("EncodePng")
def _encode_png(images: Array, *, compression: int = -1) -> Array:
    batch = images.shape[:-3]
    reserve_objects(math.prod(batch), images.nbytes)
    files = (_encoded(images[at], "PNG", compress_level=compression) for at in np.ndindex(batch))
    return strings(files, batch)


@op("EncodeJpeg")
def _encode_jpeg(
    image: Array,
    *,
    format: Literal["", "grayscale", "rgb"] = "",
    quality: int = 95,
    progressive: bool = False,
    optimize_size: bool = False,
    chroma_downsampling: bool = True,
    density_unit: Literal["in"] = "in",
    x_density: int = 300,
    y_density: int = 300,
    xmp_metadata: Literal[""] = "",
) -> bytes:
    channels = {"": (1, 3), "grayscale": (1,), "rgb": (3,)}[format]
    require(image.shape[-1] in channels, "the image's channels do not suit the format")
    return _encoded(
        image,
        "JPEG",
        quality=quality,
        progressive=progressive,
        optimize=optimize_size,
        subsampling="4:2:0" if chroma_downsampling and image.shape[-1] == 3 else "4:4:4",
        dpi=(x_density, y_density),
    )
