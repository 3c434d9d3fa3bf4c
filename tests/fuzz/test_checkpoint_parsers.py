"""A seeded, quick run of the fuzz targets."""

import random

import pytest

from tests.fuzz import parsers
from tests.support.depth import trials

ROUNDS = {"tensorflow": 300, "json": 200, "archives": 300, "hdf5": 15}
ROUNDS |= {"gguf": 75, "onnx": 75, "flax": 75, "orbax": 50, "dcp": 40}
TOKENS = [b"-1", b"1e999", b"[]", b"{}", b"null", b'""', b"9" * 30, b"\xff" * 8, b"\0" * 4]


def mutated(seed, chance):
    data = bytearray(seed)
    for _ in range(chance.choice([1, 1, 2, 5])):
        at = chance.randrange(1, len(data) + 1)
        if chance.random() < 0.7 and at < len(data):
            data[at] ^= 1 << chance.randrange(8)
        else:
            token = chance.choice(TOKENS)
            data[at : at + chance.choice([0, 1, len(token)])] = token
    return bytes(data)


@pytest.mark.parametrize("target", ROUNDS)
def test_mutated_inputs_raise_only_fsio_errors(target):
    chance = random.Random(0)
    seeds = parsers.seeds(target)
    for _ in range(trials(ROUNDS[target])):
        parsers.run(target, mutated(chance.choice(seeds), chance))


@pytest.mark.parametrize("target", ROUNDS)
def test_each_parser_accepts_its_first_seed(target):
    """Or else the fuzzer would never get past the first check."""
    for parser, seeds in parsers.targets()[target].items():
        parser(seeds[0])
