import numpy as np
import tensorflow as tf

from tests.support.op_cases import FLOATS, case, floats, ints, refused

IMAGES = floats(2, 5, 7, 3, low=0, high=1)
BYTES = ints(1, 6, 4, 2, dtype=np.uint8, low=0, high=256)
SIZES = [[10, 14], [3, 4], [1, 9], [5, 7], [13, 2]]
CORNERS = [{}, {"align_corners": True}, {"half_pixel_centers": True}]
RESIZES = ["ResizeBilinear", "ResizeBicubic", "ResizeNearestNeighbor"]
FILTERS = [
    "lanczos1",
    "lanczos3",
    "lanczos5",
    "gaussian",
    "box",
    "triangle",
    "keyscubic",
    "mitchellcubic",
]
MARGINS = [[0, 0], [1, 2], [2, 1], [0, 0]]
CONVOLUTION = {"mode": "REFLECT", "strides": [1, 2, 1, 1], "padding": "SAME"}
CROPS = [[0, 0, 1, 1], [0.1, 0.8, 0.7, 0.2], [-0.3, 0.2, 0.9, 1.4]]
TRANSFORMS = [[0.9, -0.4, 1.3, 0.4, 0.9, -2.2, 0, 0], [2.1, 0.2, -9.4, 0.1, 3.3, -4.1, 0.01, 0.02]]
CENTERS, EXTENTS = floats(60, 2, low=0, high=1), floats(60, 2, low=-0.3, high=0.3, seed=1)
BOXES = np.hstack([CENTERS - EXTENTS, CENTERS + EXTENTS])
SCORES = floats(60, low=0, high=1)
GREYS = np.float32([[[0, 0, 0], [0.5, 0.5, 0.5], [1, 1, 0], [0, 1, 1]]])


def with_nan(images):
    images[0, 2, 4] = np.nan
    return images


CASES = [
    *(
        case("NonMaxSuppressionV3", floats(900, 4), floats(900).round(1), limit, overlap, -2.0)
        for limit, overlap in [(150, 0.5), (900, 0.1)]
    ),
    *(
        case("ResizeBilinear", floats(3, 70, 60, 9), size)
        for size in ([90, 75], [65, 99], [30, 40])
    ),
    *(
        case(name, floats(2, 9, 7, 64), size, **corners).within(1e-4)
        for name in RESIZES[:2]
        for size, corners in zip(([40, 45], [5, 60], [70, 6]), CORNERS, strict=True)
    ),
    case("ResizeBilinear", ints(1, 8, 8, 64, dtype=np.uint8, low=0, high=9), [32, 32]),
    case("CropAndResize", floats(2, 5, 7, 64), CROPS, [1, 0, 1], [4, 6], extrapolation_value=7.0),
    case(
        "ImageProjectiveTransformV2",
        floats(2, 5, 7, 64),
        TRANSFORMS,
        [6, 4],
        interpolation="BILINEAR",
    ).within(1e-4),
    *(
        case("CropAndResize", images, floats(20, 4) / 4 + 0.5, [0, 1] * 10, size).within(1e-4)
        for images in [floats(2, 9, 11, 64), ints(2, 1, 5, 70), with_nan(floats(2, 9, 11, 64))]
        for size in [[14, 9], [1, 3]]
    ),
    *(case("ResizeArea", with_nan(floats(1, 6, 8, 2)), size) for size in [[6, 8], [3, 5], [9, 4]]),
    *(
        case(name, IMAGES, size, **corners)
        for name in RESIZES
        for size in SIZES
        for corners in CORNERS
    ),
    *(case("ResizeArea", IMAGES, size, **corners) for size in SIZES for corners in CORNERS[:2]),
    *(case(name, BYTES, [9, 3]).within(1e-4) for name in [*RESIZES, "ResizeArea"]),
    *(case(name, IMAGES.astype(np.float16), [4, 9]) for name in RESIZES),
    *(case(name, IMAGES[:0], [2, 2]) for name in RESIZES),
    *(refused(name, IMAGES, [0, 2]) for name in RESIZES),
    *(
        case("ScaleAndTranslate", IMAGES, size, scale, shift, kernel_type=name, antialias=smooth)
        for name in FILTERS
        for size, scale, shift, smooth in [
            ([10, 3], [2.0, 3 / 7], [0.0, 0.0], True),
            ([4, 9], [0.6, 1.3], [1.2, -0.7], False),
        ]
    ),
    *(
        case(
            "CropAndResize", IMAGES, CROPS, [1, 0, 1], size, method=method, extrapolation_value=7.0
        )
        for size in [[4, 6], [1, 1]]
        for method in ["bilinear", "nearest"]
    ),
    case("CropAndResize", BYTES, CROPS[:1], [0], [3, 3]),
    case("CropAndResize", IMAGES, floats(0, 4), ints(0), [3, 3]),
    refused("CropAndResize", IMAGES, CROPS[:1], [2], [3, 3]),
    *(
        case(
            "ImageProjectiveTransformV3",
            IMAGES,
            TRANSFORMS,
            [6, 8],
            0.5,
            interpolation=method,
            fill_mode=mode,
        )
        for method in ["NEAREST", "BILINEAR"]
        for mode in ["CONSTANT", "REFLECT", "WRAP", "NEAREST"]
    ),
    case("ImageProjectiveTransformV2", BYTES, TRANSFORMS[:1], [6, 4], interpolation="NEAREST"),
    *(
        case(
            "ExtractImagePatches",
            IMAGES,
            ksizes=[1, 2, 3, 1],
            strides=[1, *step, 1],
            rates=[1, *rate, 1],
            padding=padding,
        )
        for step, rate in [((1, 1), (1, 1)), ((2, 3), (1, 1)), ((1, 2), (3, 2))]
        for padding in ["SAME", "VALID"]
    ),
    *(
        case(
            "ExtractVolumePatches",
            floats(1, 3, 4, 5, 2),
            ksizes=[1, 2, 3, 2, 1],
            strides=[1, 1, 2, 2, 1],
            padding=padding,
        )
        for padding in ["SAME", "VALID"]
    ),
    *(
        case(name, IMAGES.astype(dtype))
        for name in ["RGBToHSV", "HSVToRGB"]
        for dtype in FLOATS[:2]
    ),
    # TensorFlow's fused kernels go wrong after the first image of a batch.
    case("FusedPadConv2D", IMAGES, MARGINS, floats(3, 2, 3, 4), **CONVOLUTION).same_as(
        lambda x, margins, filters: tf.nn.conv2d(
            tf.pad(x, margins, "REFLECT"), filters, [2, 1], "SAME"
        )
    ),
    case("FusedPadConv2D", IMAGES[:1], MARGINS, floats(3, 2, 3, 4), **CONVOLUTION),
    *(
        case(
            "FusedResizeAndPadConv2D",
            IMAGES[:1],
            [8, 9],
            MARGINS,
            floats(3, 2, 3, 4),
            resize_align_corners=align,
            **CONVOLUTION,
        )
        for align in [False, True]
    ),
    case("RGBToHSV", GREYS),
    *(case("AdjustHue", x, delta) for x in [IMAGES, GREYS] for delta in [0.3, -0.6]),
    *(case("AdjustSaturation", x, scale) for x in [IMAGES, GREYS] for scale in [0.4, 3.0]),
    case("AdjustContrastv2", IMAGES, 1.7),
    case("NonMaxSuppression", BOXES, SCORES, 20, iou_threshold=0.3),
    case("NonMaxSuppressionV2", BOXES, SCORES.round(1), 99, 0.2),
    case("NonMaxSuppressionV3", BOXES, SCORES, 99, 0.1, 0.4),
    *(
        case("NonMaxSuppressionV3", BOXES, SCORES.round(1), limit, overlap, 0.0)
        for limit, overlap in [(3, 0.5), (8, 0.0), (14, 0.0), (0, 0.5)]
    ),
    case("NonMaxSuppressionV3", BOXES[:0], SCORES[:0], 5, 0.5, 0.0),
    refused("NonMaxSuppressionV3", BOXES, SCORES[1:], 5, 0.5, 0.0),
    refused("NonMaxSuppressionV3", BOXES, SCORES, 5, 1.5, 0.0),
    *(
        entry
        for pad in [False, True]
        for entry in [
            case("NonMaxSuppressionV4", BOXES, SCORES, 50, 0.2, 0.3, pad_to_max_output_size=pad),
            case(
                "NonMaxSuppressionV5", BOXES, SCORES, 50, 0.2, 0.3, 0.0, pad_to_max_output_size=pad
            ),
            case(
                "NonMaxSuppressionV5", BOXES, SCORES, 50, 0.2, 0.3, 0.1, pad_to_max_output_size=pad
            ),
        ]
    ),
    case("NonMaxSuppressionWithOverlaps", floats(60, 60, low=0, high=1), SCORES, 9, 0.8, 0.1),
    *(
        case(
            "CombinedNonMaxSuppression",
            BOXES.reshape(2, -1, shared, 4),
            floats(2, 30 // shared, 3, low=0, high=1),
            4,
            total,
            0.3,
            0.4,
            pad_per_class=flag,
            clip_boxes=flag,
        )
        for shared, total, flag in [(1, 7, True), (3, 20, False), (1, 20, True)]
    ),
    *(
        case(
            "CombinedNonMaxSuppression",
            floats(2, 500, shared, 4, low=0, high=1),
            floats(2, 500, 6, low=0, high=1) * floats(6, low=0, high=1),
            *limits,
            0.01,
        )
        for shared in [1, 6]
        for limits in [(3, 100, 0.5), (40, 90, 0.1), (500, 300, 0.0), (9, 9, 1.0)]
    ),
]
