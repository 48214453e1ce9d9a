"""Normalise a question's text, so that near duplicates share a grouping key."""

import functools
import re
import unicodedata

# Apostrophes, with the grave and acute accents that are typed for them, and the separators in 1,000.
_WORD_INTERNAL = re.compile(r"['`\u00b4\u2018\u2019\u02bc]|(?<=\d),(?=\d{3}(?!\d))")
_NON_DECIMAL_PERIOD = re.compile(r"(?<!\d)\.|\.(?!\d)")
# Unicode classes these operators as punctuation. Before a number they are replaced by symbols, which the key retains.
_OPERATOR = re.compile(r"(?<=[\d)])\s*([-*/%\u2013])\s*(?=[-\d(])|(?<!\w)(-)(?=\d)")
_OPERATOR_SYMBOLS = {"-": "\u2212", "\u2013": "\u2212", "*": "\u00d7", "/": "\u00f7", "%": "\u2052"}
_SPACE_BETWEEN_INITIALS = re.compile(r"(?<=\b[^\W\d]) (?=[^\W\d]\b)")


def normalize_text(text: str) -> str:
    """Return the words and symbols of `text`, case-folded and joined by single spaces, without punctuation.

    Decimal points and arithmetic operators stay. Initials are joined, so that "U.S.", "U. S." and "US"
    are equal.
    """
    text = _WORD_INTERNAL.sub("", text)
    text = unicodedata.normalize("NFKC", text).casefold()
    text = _WORD_INTERNAL.sub("", text)  # NFKC maps full-width forms to these characters
    text = _OPERATOR.sub(lambda match: _OPERATOR_SYMBOLS[match[1] or match[2]], text)
    text = "".join(map(_normalize_character, text))
    text = _NON_DECIMAL_PERIOD.sub(" ", text)
    text = " ".join(text.split())
    return _SPACE_BETWEEN_INITIALS.sub("", text)


@functools.cache
def _normalize_character(character: str) -> str:
    category = unicodedata.category(character)
    if category == "Cf":  # invisible: zero-width space, soft hyphen, byte-order mark
        return ""
    if category.startswith("P") and character != ".":
        return " "
    if category.startswith("S") or unicodedata.east_asian_width(character) == "W":
        return f" {character} "  # spaces are optional around a symbol or a CJK character
    return character
