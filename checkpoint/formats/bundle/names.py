"""The names of a bundle's files, and of its special keys."""

import re

INDEX = ".index"
OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
VARIABLE = "/.ATTRIBUTES/VARIABLE_VALUE"
MAX_SHARDS = 2**31 - 1
DATA = re.compile(r"\.data-[0-9]{5,10}-of-(?P<count>[0-9]{5,10})")
MEMBER_SUFFIX = re.compile(rf"(\.index|\.meta|{DATA.pattern})$", re.IGNORECASE)


def data_file(prefix: str, shard: int, count: int) -> str:
    """Returns the name of one shard out of `count`."""
    return f"{prefix}.data-{shard:05d}-of-{count:05d}"
