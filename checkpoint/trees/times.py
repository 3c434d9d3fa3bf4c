"""Dates, times and time zones as text.

2024-10-27T02:30:00* Europe/Paris     the star is `fold`
12:00:00 +01:00 CET                   a fixed zone, and its name if it was given one
-1d 86399.000001s                     a `timedelta`
"""

import functools
import re
from datetime import date, datetime, time, timedelta, timezone, tzinfo
from typing import Any

from fsio.errors import InvalidArgumentError

_DURATION = re.compile(r"(-?[0-9]+)d ([0-9]+)\.([0-9]{6})s")


class UnknownZoneError(Exception):
    """This machine's database of time zones lacks one."""


def spell(value: Any) -> str:
    """Returns the text of a value of any class in `datetime`, or of a `ZoneInfo`."""
    if isinstance(value, timedelta):
        return f"{value.days}d {value.seconds}.{value.microseconds:06}s"
    if isinstance(value, tzinfo):
        return _spell_zone(value)
    if not isinstance(value, datetime | time):
        return str(value)
    zone = "" if value.tzinfo is None else f" {_spell_zone(value.tzinfo)}"
    return value.replace(tzinfo=None).isoformat() + "*" * value.fold + zone


def _spell_zone(zone: Any) -> str:
    if type(zone) is timezone:
        offset, name = time(tzinfo=zone).isoformat()[8:], zone.tzname(None)
        return offset if name == timezone(zone.utcoffset(None)).tzname(None) else f"{offset} {name}"
    if type(zone).__module__ == "zoneinfo" and zone.key in _zone_keys():
        return str(zone.key)
    raise InvalidArgumentError(
        f"the time zone {zone!r} cannot be stored; use datetime.timezone or a named ZoneInfo"
    )


def parse(kind: str, text: str) -> object:
    """Undoes `spell`, given the name of the class."""
    if kind == "date":
        return date.fromisoformat(text)
    if kind == "timedelta":
        if not (found := _DURATION.fullmatch(text)):
            raise ValueError
        return timedelta(*map(int, found.groups()))
    if kind not in ("datetime", "time"):
        return _parse_zone(text)
    moment, _, zone = text.partition(" ")
    naive = (datetime if kind == "datetime" else time).fromisoformat(moment.removesuffix("*"))
    return naive.replace(tzinfo=_parse_zone(zone) if zone else None, fold=moment.endswith("*"))


def _parse_zone(text: str) -> tzinfo:
    if text.startswith(("+", "-")):
        offset, *name = text.split(" ", 1)
        return timezone(time.fromisoformat(f"00:00{offset}").utcoffset() or timedelta(), *name)
    if text not in _zone_keys():  # `ZoneInfo` would make a path and a package's name of it.
        raise UnknownZoneError
    import zoneinfo

    return zoneinfo.ZoneInfo(text)


@functools.cache
def _zone_keys() -> set[str]:
    import zoneinfo

    return zoneinfo.available_timezones()
