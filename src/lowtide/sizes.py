"""Parses and formats sizes in bytes."""

from __future__ import annotations

import math
import numbers
import re

from .errors import LowtideError

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
_MAX_BYTES = 1 << 60  # a larger size means the same, no limit, and would overflow the planner's int64 sums

_UNITS = {"": 1, "b": 1, "byte": 1, "bytes": 1}
for _power, _prefix in enumerate("kmgt", 1):
    _UNITS[f"{_prefix}b"] = 1000**_power
    # A lone letter is binary, as for docker, slurm and ulimit.
    _UNITS[_prefix] = _UNITS[f"{_prefix}i"] = _UNITS[f"{_prefix}ib"] = 1024**_power

_QUANTITY = re.compile(r"(\d+(?:_\d+)*\.?\d*(?:e\+?\d{1,2})?|\.\d+)\s*([a-z]*|%)")
# Thousands separators, as reports print them. "1,500 GB" is excluded, since in some locales it means 1.5 GB.
_GROUPED = re.compile(r"[1-9]\d{0,2}(,\d{3})+((\.\d+|,\d{3})\s*[a-z]*|\s*[km][a-z]*)")


def split_quantity(text: str) -> tuple[float, str] | None:
    """`"1.5 GiB"` as `(1.5, "gib")`, or None if it is not a number and a unit."""
    text = text.strip().lower()
    match = _QUANTITY.fullmatch(text.replace(",", "") if _GROUPED.fullmatch(text) else text)
    return (float(match[1]), match[2]) if match else None


def parse_size(size: object, name: str, forms: str = '"20GiB" or a number of bytes') -> int:
    """The bytes meant by `size`, which the user passed as `name`."""
    quantity = split_quantity(size) if isinstance(size, str) else None
    if isinstance(size, numbers.Real) and not isinstance(size, bool):
        quantity = math.inf if size == math.inf else float(min(max(size, 0), _MAX_BYTES)), ""  # type: ignore[call-overload, arg-type, unused-ignore]
    if quantity is None or quantity[1] not in _UNITS or not 0 < quantity[0] < math.inf:
        comma = " A comma is ambiguous here: use a point for decimals." * (isinstance(size, str) and "," in size)
        raise LowtideError(f"{name}={size!r} is not a positive size. Write it as {forms}.{comma}")
    number, unit = quantity
    if not unit and number < MIB:
        suggestion = f"{number:g}{'GiB' if number < 256 else 'MiB'}"
        share = f' or "{number * 100:g}%"' if number <= 1 and "%" in forms else ""
        raise LowtideError(f'{name}={size!r} would be a number of bytes. Did you mean "{suggestion}"{share}?')
    return round(min(number * _UNITS[unit], _MAX_BYTES))


def format_size(nbytes: float) -> str:
    for unit, scale, minimum in (("GiB", GIB, 10), ("MiB", MIB, 1), ("KiB", KIB, 1)):
        if abs(nbytes) >= scale * minimum:
            return f"{nbytes / scale:,.1f} {unit}"
    return f"{nbytes:.0f} B"
