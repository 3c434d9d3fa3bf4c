"""Python's basic subscripts as the arguments of StridedSlice."""

from collections.abc import Sequence
from typing import Any


def strided(subscript: Sequence[Any]) -> tuple[list[list[Any]], dict[str, int]]:
    """Returns the begin, end and strides, and the masks. A number may be a tensor of any kind."""
    rows: list[tuple[Any, ...]] = []
    masks = {f"{kind}_mask": 0 for kind in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")}
    for position, item in enumerate(subscript):
        bit = 1 << position
        if item is None or item is ...:
            masks["new_axis_mask" if item is None else "ellipsis_mask"] |= bit
            rows.append((0, 0, 1))
        elif isinstance(item, slice):
            masks["begin_mask"] |= bit * (item.start is None)
            masks["end_mask"] |= bit * (item.stop is None)
            given = zip((item.start, item.stop, item.step), (0, 0, 1), strict=True)
            rows.append(tuple(blank if value is None else value for value, blank in given))
        else:
            masks["shrink_axis_mask"] |= bit
            rows.append((item, item + 1, 1))
    return [[row[column] for row in rows] for column in range(3)], masks
