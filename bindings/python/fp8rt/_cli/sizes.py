"""Sizes as people and spreadsheets write them."""

import re
import unicodedata
from collections.abc import Sequence

from .problems import MAX_SIZE

_TIMES = re.compile(r"\s*[xX\N{MULTIPLICATION SIGN}*]\s*")
_INVISIBLE = dict.fromkeys(map(ord, "\u200b\u200e\u200f\u2060\ufeff"))


def tidy(text: str) -> str:
    """Drops invisible characters and outer space, and makes every space an ordinary one."""
    return " ".join(text.translate(_INVISIBLE).split())


def quoted(text: str) -> str:
    return repr(text if len(text) <= 40 else text[:37] + "...")


def parse_size(text: str, what: str, thousands: str = ",") -> int:
    """Reads a whole number, or raises ValueError. `thousands` is the locale's likely mark."""
    # Spreadsheets keep a number as text by writing '4096 or ="4096".
    plain = re.sub(r"""^(?:="(.*)"|'(.*))$""", r"\1\2", tidy(text)).removeprefix("+")
    plain = "".join(str(unicodedata.decimal(char, char)) for char in plain)
    if not plain:
        raise ValueError(f"{what} is empty")
    if re.fullmatch(r"0\d\d", plain):
        raise ValueError(
            f"{what} is {quoted(text)}, which looks like the end of a number that was split at its "
            "thousands; write the digits alone"
        )
    # An exponent is exact only if every digit is shown: 1.43E+04 was 14336 before it was saved.
    if power := re.fullmatch(r"([1-9])(?:[.,](\d+))?[eE]\+?(\d{1,2})", plain):
        exponent, decimals = int(power[3]), power[2] or ""
        if len(decimals) < exponent:
            raise ValueError(
                f"{what} is {quoted(text)}, which may have lost digits; write them all"
            )
        plain = f"{power[1]}{decimals[:exponent]}.{decimals[exponent:].ljust(4, '0')}"
    marks = re.escape(thousands) + " _'\N{RIGHT SINGLE QUOTATION MARK}"
    whole = re.fullmatch(rf"(\d+|[1-9]\d{{0,2}}(?:[{marks}]\d{{3}})+)(?:[.,]0+)?", plain)
    if re.fullmatch(r"\d{1,3}[.,]\d{3}", plain) and (not whole or plain.endswith("000")):
        raise ValueError(
            f"{what} is {quoted(text)}, whose {plain[-4]!r} may mark thousands or decimals; "
            "write the digits alone"
        )
    if not whole:
        raise ValueError(f"{what} is {quoted(text)}, but must be a whole number such as 4096")
    digits = re.sub(r"\D", "", whole[1]).lstrip("0")
    if not digits or len(digits) > len(str(MAX_SIZE)) or int(digits) > MAX_SIZE:
        raise ValueError(f"{what} is {quoted(text)}, but must be from 1 to {MAX_SIZE}")
    return int(digits)


def looks_like_product(text: str) -> bool:
    return re.fullmatch(r"[-+]?\d[\d.,_ ]*(x[-+\d.,_ ]*)+", _TIMES.sub("x", tidy(text))) is not None


def names_for(product: str, dense: str = "MNK") -> str:
    """Four sizes are a grouped shape's. They come in one order, so not under another heading."""
    return "GMNK" if dense == "MNK" and len(_TIMES.split(tidy(product))) == 4 else dense


def parse_product(text: str, names: Sequence[str] = "MNK") -> list[int]:
    """Reads sizes joined by x, one for each of `names`."""
    parts = _TIMES.split(tidy(text))
    if len(parts) != len(names):
        example = "x".join(["4096"] * len(names))
        raise ValueError(f"{quoted(text)} is not {'x'.join(names)}, such as {example}")
    return [parse_size(part, name) for part, name in zip(parts, names, strict=True)]
