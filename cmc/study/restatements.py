"""Detect an "or" that repeats one answer in another form, as in "5%, or 0.05", and is therefore not a hedge."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise

OR_SEPARATOR = r"[ ,(]{0,3}\bor,? (?:(?:about|around|approximately|roughly|exactly|simply|just) |[~≈] ?)?"

_MAX_ROUNDING_ERROR = Fraction(1, 95)  # relative: 0.33 restates 1/3, and 0.5 does not restate 49%
# For each dimension, the size of each unit in the dimension's base unit. Names are singular and in lower case.
_UNIT_SIZES = {
    "number": {"": "1", "%": "0.01", "dozen": "12"},
    "money": {"$ dollar": "1", "cent": "0.01"},
    "time": {"sec second": "1", "min minute": "60", "h hr hour": "3600", "day": "86400", "week": "604800"},
    "calendar": {"month": "1", "year": "12", "decade": "120", "century centurie": "1200"},
    "length": {"mm millimeter millimetre": "0.001", "cm centimeter centimetre": "0.01", "m meter metre": "1"}
    | {"km kilometer kilometre": "1000", "inch inche": "0.0254", "ft foot feet": "0.3048", "yard": "0.9144"}
    | {"mi mile": "1609.344"},
    "mass": {"mg": "0.001", "g gram": "1", "kg kilogram": "1000", "oz ounce": "28.3495", "lb pound": "453.592"},
    "volume": {"ml milliliter millilitre": "0.001", "l liter litre": "1"},
}
_UNITS = {
    name: (dimension, Fraction(size))
    for dimension, sizes in _UNIT_SIZES.items()
    for names, size in sizes.items()
    for name in names.split(" ")
}
_NUMBER = r"-?(?:\d{1,3} \d{1,3}/[1-9]\d{0,2}|\d{1,15}(?:\.\d{1,15}|/[1-9]\d{0,8})?)(?![\d/]|\.\d)"
_QUANTITY = re.compile(rf"(?<![\w./])(?P<currency>\$?)(?P<number>{_NUMBER})(?: ?(?P<word>%|(?!or\b)[A-Za-z]+\b))?")
_NAME = re.compile(r"\b(?:[A-Z][a-z]+(?: (?:(?:of|and|the|for) ){0,2}[A-Z][a-z]+){1,7}|[A-Z]{2,8})\b")
_SEPARATOR = re.compile(rf"{OR_SEPARATOR}(?:the )?")

Span = tuple[int, int]  # character offsets: start and end


@dataclass(frozen=True)
class _Quantity:
    dimension: str
    unit_size: Fraction
    value: Fraction  # in the dimension's base unit
    rounding_error: Fraction  # half of the last digit; 0 for a fraction
    noun: str  # the following word, if it is not a known unit
    span: Span  # without `noun`


def find_restatements(text: str) -> list[Span]:
    """Return the span of each "X or Y" in which Y restates X. `text` is the output of `respell`."""
    if " or" not in text and "(or" not in text:
        return []
    spans = []
    for first_match, second_match in _find_alternatives(_QUANTITY, text):
        first = _parse_quantity(first_match)
        second = _parse_quantity(second_match)
        if _is_same_quantity(first, second):
            spans.append((first.span[0], second.span[1]))
    for first_match, second_match in _find_alternatives(_NAME, text):
        acronym, name = sorted((first_match[0].removeprefix("The "), second_match[0]), key=len)
        if acronym == "".join(filter(str.isupper, name)):
            spans.append((first_match.start(), second_match.end()))
    return spans


def _find_alternatives(pattern: re.Pattern[str], text: str) -> Iterator[tuple[re.Match[str], re.Match[str]]]:
    """Yield the consecutive matches of `pattern` that only an "or" separates."""
    for first, second in pairwise(pattern.finditer(text)):
        if _SEPARATOR.fullmatch(text, first.end(), second.start()):
            yield first, second


def _parse_quantity(match: re.Match[str]) -> _Quantity:
    number = match["number"]
    word = (match["word"] or "").lower().removesuffix("s")
    is_unit = word in _UNITS
    dimension, unit_size = _UNITS.get(match["currency"] or word, _UNITS[""])
    magnitude = sum(map(Fraction, number.removeprefix("-").split()), Fraction(0))
    value = -magnitude if number.startswith("-") else magnitude
    decimal_count = len(number.partition(".")[2])
    rounding_error = Fraction(0) if "/" in number else Fraction(1, 2 * 10**decimal_count)
    return _Quantity(
        dimension=dimension,
        unit_size=unit_size,
        value=value * unit_size,
        rounding_error=rounding_error * unit_size,
        noun="" if is_unit else word,
        span=match.span() if is_unit else (match.start(), match.end("number")),
    )


def _is_same_quantity(first: _Quantity, second: _Quantity) -> bool:
    if first.dimension != second.dimension or first.noun not in ("", second.noun):
        return False
    difference = abs(first.value - second.value)
    has_fraction = not (first.rounding_error and second.rounding_error)
    if first.unit_size == second.unit_size and not has_fraction:
        # "100 or 100.4" and "May 5 or 5 June" are two guesses each.
        return difference == 0 and first.noun == second.noun
    # The second form is derived from the first, so only its rounding explains a difference.
    rounding_error = second.rounding_error or first.rounding_error
    return difference <= min(rounding_error, _MAX_ROUNDING_ERROR * abs(first.value))
