"""Layers that turn words and categories into ids."""

import os
import re
from functools import partial
from itertools import pairwise
from pathlib import PureWindowsPath
from typing import Any, Literal

import numpy as np

from fsio import store, uris
from fsio.errors import DataLossError
from fsio.runtime.core import budgets
from fsio.runtime.core.ports import convert
from fsio.runtime.kernels.common import STRING
from fsio.runtime.loading.keras import functions as f
from fsio.runtime.loading.keras.config import leaves
from fsio.runtime.loading.keras.files import check_size
from fsio.runtime.loading.keras.layers.preprocessing import Dense, Mode, encoded, stated_dtype
from fsio.runtime.loading.keras.symbols import FLOAT32, INT64, Symbol
from fsio.runtime.loading.keras.table import Site, Sizes, layer

_PUNCTUATION = r"[!-/:-@\[-`{-~]"
_CROSSING_KEY = 0xDECAFCAFFE
_DERIVED = "vocabulary_size|has_input_vocabulary"
Utf8 = Literal["utf-8", None]
Vocabulary = list[str] | list[int] | np.ndarray | str | None


def _hashed(x: Symbol, count: int, salt: Any) -> Symbol:
    x = x if x.dtype == STRING else x.astype(INT64).op("AsString")
    if salt is None:
        return x.op("StringToHashBucketFast", num_buckets=count)
    key = salt if isinstance(salt, list) else [salt, salt]
    return x.op("StringToHashBucketStrong", num_buckets=count, key=key)


@layer("Hashing", casts=False)
def _hashing(
    at: Site,
    x: Symbol,
    *,
    num_bins: int,
    mask_value: Any = None,
    salt: Any = None,
    output_mode: Mode = "int",
    sparse: Dense = False,
) -> Symbol:
    if mask_value is None or num_bins == 1:
        ids = _hashed(x, num_bins, salt)
    else:
        ids = f.where(x.op("Equal", mask_value), 0, _hashed(x, num_bins - 1, salt) + 1)
    return encoded(at, ids, output_mode, num_bins, stated_dtype(at, output_mode))


@layer("HashedCrossing", casts=False)
def _hashed_crossing(
    at: Site,
    xs: list[Symbol],
    *,
    num_bins: int,
    output_mode: Literal["int", "one_hot"] = "int",
    sparse: Dense = False,
) -> Symbol:
    columns = [f.reshape(x if x.dtype == STRING else x.astype(INT64), [-1, 1]) for x in xs]
    settings = {"num_buckets": num_bins, "hash_key": _CROSSING_KEY, "hashed_output": True}
    types = {"out_type": INT64, "internal_type": INT64, "gives": [(None, 2), (None,)]}
    _, ids = at.graph.ops("SparseCross", [], [], [], columns, **settings, **types)
    ids = f.reshape(ids, xs[0].sizes())
    return encoded(at, ids, output_mode, num_bins, stated_dtype(at, output_mode))


def _granted(path: str | None) -> bytes:
    """A path in a config is never opened, but its last name is sought in the readable folders."""
    if not path:
        raise NotImplementedError("a vocabulary that is not in the file")
    run, name = budgets.current(), PureWindowsPath(path).name
    for folder in run.policy.readable:
        if store.find(uri := uris.safe_join(uris.expanded(folder), name)):
            return run.sandbox.read(os.fsencode(uri), partial(check_size, policy=run.policy))
    advice = f"add the folder that holds {name[:200]!r} to Policy(readable=...)"
    raise NotImplementedError(f"a vocabulary that is not in the file; {advice}")


def _lines(content: bytes, count: int | None, what: str) -> list[str]:
    """Keras writes a token a line and escapes nothing, so only `count` shows a line break's."""
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise DataLossError(f"{what} is not in UTF-8; save it as that") from None
    lines = re.split("\r?\n" if text.partition("\n")[0].endswith("\r") else "\n", text)
    if count and len(lines) == count + 1 and ("", "") in (pairs := list(pairwise(lines))):
        lines[(at := pairs.index(("", ""))) : at + 2] = ["\n"]
    while len(lines) > (count or 1) and not lines[-1]:
        lines.pop()
    if count and len(lines) != count:
        raise DataLossError(f"{what} has {len(lines):,} lines, but the layer had {count:,} tokens")
    return lines


class _Lookup:
    """A vocabulary. Its ids start with one for the mask, and then those for unknown tokens."""

    def __init__(self, at: Site, is_text: bool, mask: Any, unknown: Any, buckets: int) -> None:
        self._at, self._mask, self._unknown, self._buckets = at, mask, unknown, buckets
        self._dtype = STRING if is_text else INT64
        self._mode = at.layer.config.get("output_mode", "int").replace("-", "_")
        self._first_bucket = int(mask is not None and self._mode == "int")
        self._start = self._first_bucket + buckets
        tokens = self._stored()
        special = convert("a token", [mask] * self._first_bucket + [unknown], self._dtype)
        head, expected = tokens[: self._start], special[: self._first_bucket].tolist()
        expected += special[-1:].tolist() * min(buckets, len(tokens))
        self._had_special = head.tolist() == expected
        self._tokens = tokens[self._start :] if self._had_special else tokens

    def _stored(self) -> Any:
        config = self._at.layer.config
        tokens = config.get("vocabulary")
        if tokens is None or isinstance(tokens, str):
            count = None if config.get("pad_to_max_tokens") else config.get("vocabulary_size")
            if (text := self._at.model.asset(self._at.layer, "vocabulary.txt")) is None:
                text, count = _granted(tokens), count and count - self._start
            lines = _lines(text, count, f"the vocabulary of {self._at.layer}")
            tokens = lines if self._dtype == STRING else list(map(int, lines))
        return convert("the vocabulary", tokens, self._dtype)

    def _find(self, x: Symbol, keys: Any, values: Any, default: Any) -> Symbol:
        graph = self._at.graph
        name = f"{graph.scope}table_{len(graph.initializers)}"
        types = {"key_dtype": keys.dtype, "value_dtype": values.dtype, "shared_name": name}
        table = graph.op("HashTableV2", gives=(), **types)
        graph.ops("LookupTableImportV2", table, keys, values, gives=[])
        graph.initializers.append(graph.effects.pop())
        default = graph.tensor(default, values.dtype)
        return table.op("LookupTableFindV2", x.astype(keys.dtype), default, gives=x.shape)

    @property
    def _ids(self) -> Any:
        return np.arange(len(self._tokens), dtype=INT64) + self._start

    def tokens(self, ids: Symbol) -> Symbol:
        found = self._find(ids, self._ids, self._tokens, self._unknown)
        if self._mask is None:
            return found
        return ids.graph.op("SelectV2", ids == 0, self._mask, found)

    def ids(self, x: Symbol, salt: Any = None, hashes: bool = True) -> Symbol:
        x = x.astype(self._dtype)
        ids = self._find(
            x, self._tokens, self._ids, self._first_bucket if self._buckets == 1 else -2
        )
        if self._mask is not None:
            ids = f.where(x.op("Equal", self._mask), self._first_bucket - 1, ids)
        if self._buckets > 1:
            bucket = _hashed(x, self._buckets, salt) if hashes else x % self._buckets
            ids = f.where(ids == -2, bucket + self._first_bucket, ids)
        elif not self._buckets:
            message = f"{self._at.layer} got a token that is not in its vocabulary"
            is_known = f.reduction("All", ids != -2)
            x.graph.ops("Assert", is_known, [x.graph.tensor(message, STRING)], gives=[])
        return ids

    def encoded(self, ids: Symbol) -> Any:
        at, config = self._at, self._at.layer.config
        depth = self._start + len(self._tokens)
        depth = config["max_tokens"] if config.get("pad_to_max_tokens") else depth
        if self._mode != "tf_idf":
            is_whole = self._mode == "int" or at.era.major > 2
            return encoded(at, ids, self._mode, depth, INT64 if is_whole else FLOAT32)
        if (given := config.get("idf_weights")) is None:
            weights = at.weight("idf_weights", [depth], trainable=False)
        else:
            at.skip(*["idf_weights"] * (at.era.major < 3))  # Keras 2 stores them as well.
            weights = at.graph.tensor(given, FLOAT32)
            if not self._had_special:
                weights = f.pad(weights, [[self._start, 0]], "constant", float(np.mean(given)))
            weights = f.pad(weights, [[0, depth - weights.shape[0]]])
        return encoded(at, ids, "count", depth, FLOAT32) * weights


@layer("StringLookup IntegerLookup", casts=False, ignore=_DERIVED)
def _lookup(
    at: Site,
    x: Symbol,
    *,
    max_tokens: int | None = None,
    num_oov_indices: int = 1,
    mask_token: Any = None,
    oov_token: Any = None,
    vocabulary: Vocabulary = None,
    vocabulary_dtype: Literal["string", "int64", None] = None,
    idf_weights: Any = None,
    invert: bool = False,
    output_mode: Mode | Literal["tf_idf"] = "int",
    pad_to_max_tokens: bool = False,
    sparse: Dense = False,
    encoding: Utf8 = None,
    oov_method: Literal["floormod", "farmhash"] = "floormod",
    salt: Any = None,
) -> Any:
    is_text = at.layer.kind == "StringLookup"
    lookup = _Lookup(at, is_text, mask_token, oov_token, num_oov_indices)
    if invert:
        return lookup.tokens(x)
    return lookup.encoded(lookup.ids(x, salt, is_text or oov_method == "farmhash"))


def _split(x: Symbol, split: str) -> tuple[Symbol, Symbol]:
    """Returns the pieces of a vector of strings, and where each string's start."""
    graph = x.graph
    if split == "character":
        settings = {"input_encoding": "UTF-8", "Tsplits": INT64, "gives": [(None,), (None,)]}
        starts, codes = graph.ops("UnicodeDecode", x, **settings)
        each = graph.op("Range", 0, codes.size(0) + 1, 1).astype(INT64)
        return codes.op("UnicodeEncode", each, output_encoding="UTF-8", gives=(None,)), starts
    places, words = graph.ops("StringSplitV2", x, "", gives=[(None, 2), (None,)])
    rows = places[:, 0]
    counts = rows.op("OnesLike").op("UnsortedSegmentSum", rows, x.size(0), gives=(None,))
    return words, f.pad(counts.op("Cumsum", 0), [[1, 0]])


@layer("TextVectorization", casts=False, ignore=_DERIVED)
def _text_vectorization(
    at: Site,
    x: Symbol,
    *,
    max_tokens: int | None = None,
    standardize: Any = "lower_and_strip_punctuation",
    split: Literal["whitespace", "character", None] = "whitespace",
    ngrams: Sizes | None = None,
    output_mode: Literal["int", "multi_hot", "binary", "count", "tf_idf", "tf-idf"] = "int",
    output_sequence_length: int | None = None,
    pad_to_max_tokens: bool = False,
    vocabulary: Vocabulary = None,
    idf_weights: Any = None,
    sparse: Dense = False,
    ragged: Literal[False] = False,
    encoding: Utf8 = None,
) -> Any:
    if standardize not in ("lower_and_strip_punctuation", "lower", "strip_punctuation", None):
        raise NotImplementedError(f"standardize={repr(standardize)[:80]}")
    if "lower" in (standardize or ""):
        x = x.op("StringLower")
    if "strip" in (standardize or ""):
        x = x.op("StaticRegexReplace", pattern=_PUNCTUATION, rewrite="")
    lookup, length = _Lookup(at, True, "", "[UNK]", 1), output_sequence_length
    if split is None:
        if ngrams is not None:
            raise NotImplementedError("ngrams and no split")
        ids = lookup.ids(x)
        if length is not None:
            ids = f.pad(ids, [*[[0, 0]] * (x.ndim - 1), [0, length]])[..., :length]
        return lookup.encoded(ids)
    x = f.squeeze(x, 1) if x.ndim > 1 else x
    tokens, starts = _split(x, split)
    if ngrams is not None:
        if isinstance(ngrams, int) and ngrams > 1000:
            raise NotImplementedError(f"ngrams={ngrams}")
        widths = list(range(1, ngrams + 1)) if isinstance(ngrams, int) else leaves(ngrams)
        plain = {"left_pad": "", "right_pad": "", "pad_width": 0, "preserve_short_sequences": False}
        settings = {"separator": " ", "ngram_widths": widths, "gives": [(None,), (None,)]}
        tokens, starts = at.graph.ops("StringNGrams", tokens, starts, **plain, **settings)
    shape, filler = np.array([-1, length or -1], INT64), 0 if output_mode == "int" else -1
    rows = {"row_partition_types": ["ROW_SPLITS"], "gives": (x.shape[0], length)}
    ids = at.graph.op("RaggedTensorToTensor", shape, lookup.ids(tokens), filler, [starts], **rows)
    return lookup.encoded(ids)
