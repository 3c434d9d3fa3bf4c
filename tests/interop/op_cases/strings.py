import numpy as np
import tensorflow as tf

from tests.support.op_cases import FLOATS, INTEGERS, bools, case, floats, ints, refused, words

TEXTS = [
    b"a b  c",
    b"",
    b" lead,trail, ",
    b",,",
    "Žluť, KŮŇ ß".encode(),
    b"tab\tnew\nline\0",
    b"a ",
]
BROKEN = [b"ok", b"a\xffb", b"\xe2\x82", b"\xed\xa0\x80\x01", b"", "é".encode() * 200 + b"\x80"]
GRAMS = {"separator": "|", "left_pad": "<", "right_pad": ">"}
REWRITES = [
    (r"\s+", " "),
    (r"[[:punct:]]", ""),
    (r"(\w)(\w)?", r"\2\1\\\0"),
    (r"a*", "-"),
    (r"", "."),
    (r"^|$", "|"),
    (r"\b", "|"),
    (r"\p{Lu}", "U"),
    (r".", "x"),
]
FORMATS = [
    {},
    {"precision": 2},
    {"scientific": True},
    {"shortest": True},
    {"width": 12, "fill": "0"},
]
CSV_DEFAULTS = [np.int32([]), np.float32([1.5]), [b"none"]]

MARKED_UP = [
    "<b>žluť</b> a\n<i\n> @bo_b|http://a.é/😀\x0b1... ^] xxyy-".encode(),
    b"<\xff> a\xc5 https://x\x80y \xe0\x80\x80 \xf0\x80\x80\x80",
    b"<" * 3000 + b">",
    b"",
]

CASES = [
    *(
        case("StaticRegexReplace", ["žl-ť, [a]^b\\K!".encode(), b"\xff!"], pattern=p, rewrite="")
        for p in [r"[!-/\[\]^\\]", "[a-k]+", "[^a]", "[[:alpha:]]", r"[\W]", "[a][b]", "[ť]"]
    ),
    *(
        case(
            "StaticRegexReplace", [b"a<br /> \t\x0b\n\xc5\xbe-1,,", b"\xff "], pattern=p, rewrite=r
        )
        for p in ["<br />", ",", r"\s+", r"\w", r"[\d,-]+", r"[\s-a]", " +", "a|,"]
        for r in ["", " _", r"\0\0"]
    ),
    *(
        case("StaticRegexReplace", MARKED_UP, pattern=pattern, rewrite=rewrite)
        for pattern in [
            *("<[^>]+>", "<.*?>", "<.*>", r"https?://\S+|@\w+", r"[^a-z\s]", r"\W\D?", r"a.|\.+"),
            *(r"[^\s\S]|-", r"[^\d]??1", r"b*a|\|", "a*", "a|", r"[\^-]\]", "x+?y*", "[^][a]"),
        ]
        for rewrite in ["", "é"]
    ),
    case("StringJoin", [words(2, 3), b"-", words(2, 3, seed=1)], separator=", "),
    case("StringJoin", [b"a", b"b"]),
    case("StringJoin", [words(0)]),
    refused("StringJoin", [words(2), words(3)]),
    *(
        case("ReduceJoin", words(2, 3, 2), np.int32(axes), separator="/", keep_dims=keep)
        for axes in [0, -1, [0, 1], [1, 0], [2, 1, 0], []]
        for keep in [False, True]
    ),
    case("ReduceJoin", words(2, 0), 1),
    case("UnsortedSegmentJoin", words(4, 2), [2, 0, 2, 2], 4, separator="+"),
    *(
        case("StringSplit", TEXTS, marks, skip_empty=skip)
        for marks in [b" ", b", ", b""]
        for skip in [False, True]
    ),
    *(
        case("StringSplitV2", TEXTS, mark, maxsplit=limit)
        for mark in [b"", b",", b", "]
        for limit in [-1, 0, 1, 2]
    ),
    *(case(name, words(0), b" ") for name in ["StringSplit", "StringSplitV2"]),
    refused("StringSplitV2", words(2, 2), b" "),
    *(
        case(
            "StringNGrams",
            words(7),
            np.int64([0, 4, 4, 5, 7]),
            ngram_widths=widths,
            pad_width=pad,
            preserve_short_sequences=keep,
            **GRAMS,
        )
        for widths, pad, keep in [
            ([1, 2], 0, False),
            ([3], 0, True),
            ([2, 3], -1, False),
            ([5], 1, True),
        ]
    ),
    case(
        "StringNGrams",
        words(0),
        [0, 0],
        ngram_widths=[2],
        pad_width=-1,
        preserve_short_sequences=False,
        **GRAMS,
    ),
    case("StringStrip", TEXTS),
    *(
        case(name, TEXTS, encoding=e)
        for name in ["StringLower", "StringUpper"]
        for e in ["", "utf-8"]
    ),
    case("StringLower", b"SCALAR\0"),
    *(
        entry
        for unit in ["BYTE", "UTF8_CHAR"]
        for entry in [
            case("StringLength", TEXTS, unit=unit),
            case("Substr", TEXTS, 0, 3, unit=unit),
            case("Substr", TEXTS[4], [1, -3, 2], [2, 9, -1], unit=unit),
            refused("Substr", [b"ab"], 3, 1, unit=unit),
        ]
    ),
    *(
        case(
            "StringToNumber",
            [b"1.5", b" -2e3 ", b"inf", b"NaN", b".5", b"0x10", b"1e99"],
            out_type=t,
        )
        for t in FLOATS[:2]
    ),
    *(case("StringToNumber", [b"12", b" -7 ", b"007"], out_type=t) for t in [np.int32, np.int64]),
    *(refused("StringToNumber", text) for text in [b"", b"1_0", b"1.5x", b"abc"]),
    *(refused("StringToNumber", text, out_type=np.int32) for text in [b"1.0", b"3000000000"]),
    *(case("AsString", floats(4, dtype=t) * t(99), **f) for t in FLOATS[:2] for f in FORMATS),
    case("AsString", [np.inf, -np.inf, np.nan, 0, 1e20, 1e-9]),
    *(case("AsString", ints(2, 2, dtype=dtype)) for dtype in INTEGERS),
    case("AsString", ints(4), width=4, fill="0"),
    *(case("AsString", x) for x in [bools(3), words(3), floats(2, dtype=np.complex64)]),
    *(case("AsString", x, width=6) for x in [bools(3), words(3)]),
    refused("AsString", ints(2), precision=2),
    case("StringFormat", [ints(8, 7), b"text", 1.5], template="a %s b %s c %s"),
    case(
        "StringFormat",
        [ints(2, 2, 3), words(4), bools(2)],
        template="{} {} {}",
        placeholder="{}",
        summarize=-1,
    ),
    case("StringFormat", [floats(3), floats(2, dtype=np.float64), [0.1, 1e10]], template="%s%s%s"),
    *(
        case(
            "StaticRegexReplace", TEXTS, pattern=pattern, rewrite=rewrite, replace_global=everywhere
        )
        for pattern, rewrite in REWRITES
        for everywhere in [False, True]
    ),
    case("RegexReplace", BROKEN, b"[^a]", b"_"),
    refused("RegexReplace", TEXTS, b"(", b""),
    case("RegexFullMatch", TEXTS, b"a.*"),
    case("StaticRegexFullMatch", [b"a" * 50, b"aab"], pattern="(a*)*b"),
    *(
        case(
            name, BROKEN, input_encoding="UTF-8", errors=errors, replace_control_characters=controls
        )
        for name in ["UnicodeDecode", "UnicodeDecodeWithOffsets"]
        for errors in ["replace", "ignore"]
        for controls in [False, True]
    ),
    case(
        "UnicodeDecodeWithOffsets",
        ["a😀é".encode("utf-16-be")],
        input_encoding="UTF-16-BE",
        Tsplits=np.int32,
    ),
    case("UnicodeDecodeWithOffsets", [*TEXTS, "😀€".encode()], input_encoding="UTF-8"),
    case("UnicodeDecode", words(0), input_encoding="utf8"),
    refused("UnicodeDecode", BROKEN, input_encoding="UTF-8", errors="strict"),
    *(
        entry
        for encoding in ["UTF-8", "UTF-16-BE", "UTF-32-BE"]
        for entry in [
            case(
                "UnicodeTranscode",
                BROKEN,
                input_encoding="UTF-8",
                output_encoding=encoding,
                replacement_char=63,
            ),
            case(
                "UnicodeEncode",
                [97, 0x1F600, 0xD800, -1, 233],
                [0, 2, 2, 5],
                output_encoding=encoding,
            ),
        ]
    ),
    case("UnicodeEncode", [97, -1, 98], [0, 3], output_encoding="UTF-8", errors="ignore"),
    refused("UnicodeEncode", [-1], [0, 1], output_encoding="UTF-8", errors="strict"),
    *(
        case("DecodeRaw", [b"abcdefgh", b"\0\1\2\3\4\5\6\7"], out_type=dtype, little_endian=little)
        for dtype in [np.uint8, np.int16, np.float32, np.int64]
        for little in [False, True]
    ),
    *(case("DecodeRaw", x, out_type=np.int32) for x in [b"", words(0)]),
    *(refused("DecodeRaw", x, out_type=np.int16) for x in [[b"abc"], [b"ab", b"abcd"]]),
    *(case("SerializeTensor", x) for x in [floats(2, 3), words(3), ints(), bools(0)]),
    *(
        case("ParseTensor", tf.make_tensor_proto(x).SerializeToString(), out_type=x.dtype)
        for x in [floats(2, 3), words(3), ints()]
    ),
    refused("ParseTensor", b"\xff", out_type=np.float32),
    case("DecodePaddedRaw", TEXTS, 4, out_type=np.int16),
    *(case("EncodeBase64", BROKEN, pad=pad) for pad in [False, True]),
    case("DecodeBase64", [b"", b"YQ", b"YQ==", b"-_-_"]),
    *(refused("DecodeBase64", text) for text in [b"+/+/", b"Y", b"a b="]),
    case("DecodeCSV", [b"1,2.5,a", b'-3,,"x,""y"""', b" 4 ,NA,"], CSV_DEFAULTS, na_value="NA"),
    case(
        "DecodeCSV",
        b'0;1;x;2;"q"',
        CSV_DEFAULTS,
        field_delim=";",
        select_cols=[1, 3, 4],
        use_quote_delim=False,
    ),
    *(
        refused("DecodeCSV", [line], CSV_DEFAULTS)
        for line in [b",1,a", b"1,2", b'1,2,a"b', b"x,2,a"]
    ),
]
