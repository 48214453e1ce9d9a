"""One spelling for the many ways to write a name, a number or a date, and the words of a text."""

import re
import unicodedata
from decimal import Decimal
from math import gcd

_ACCENT = re.compile("[\u0300-\u036f]")
# Unicode decomposition leaves these alone.
_PLAIN = str.maketrans("øØłŁđĐ\u0131\u2212\u2013♯\u2019\u2044。、", "oOlLdDi--#'/.,") | str.maketrans(
    {"æ": "ae", "Æ": "Ae", "œ": "oe", "Œ": "Oe", "&": " and "}
)
_JOINER = re.compile(
    r"""(?<=\b[^\W\d])\.\ ?(?=[^\W\d]\b)  # U.S., J. K.
      | (?<=\d)(?:,|\{,\})(?=\d{3}(?!\d)) # 1,000, also as LaTeX writes it""",
    re.VERBOSE,
)

_SCALES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_SCALED = re.compile(rf"(?<![\w.])(\d+(?:\.\d+)?) ({'|'.join(_SCALES)})\b", re.I)
_SPOKEN_YEAR = re.compile(r"\b(1\d|20) (\d\d)\b")  # what "nineteen eighty-four" becomes
_MINUS = re.compile(r"(?<!\d )\b(?:minus|negative) (?=\d)|(?<![\w-])-\$(?=\d)", re.I)
_PERCENT = re.compile(r"(?<=\d) ?per ?cent\b")
_UNIT = re.compile(r"(?<=\d)([kcm]?[mg]|k[mg]s|ml|cc|ft|lbs?|mph)\b")
_FRACTION = re.compile(r"(?<![\w./])(?<!\d )(\d{1,3})/(\d{1,3})(?![\w/]|\.\d)")
_DECIMAL = re.compile(r"(?:(?<![\d.])(\d+)|(?<![^\s$(=-]))\.(\d+)(?!\.?\d)")

_MONTHS = "January February March April May June July August September October November December".split()  # noqa: SIM905
_MONTH = rf"(?:{'|'.join(f'{name}|{name[:3]}' for name in _MONTHS)}|Sept)\b"
_DAY = r"(?:[12]\d|3[01]|0?[1-9])(?:st|nd|rd|th)?\b(?![.:]\d)"
_NAMED_DATE = re.compile(
    rf"""\b(?: (?P<before>{_DAY}) (?:\ of\ |[ -]|(?<=[dht]),\ ) (?P<first>{_MONTH}) (?!\.?\ {_DAY})  # 19th of March
             | (?P<second>{_MONTH}) (?:\.?,?\ (?:the\ )?(?P<after>{_DAY}) | (?=\.?,?\ (?:of\ )?\d{{4}}\b)) )
        (?:\.?,?(?:\ of\ |[ ,-])(?P<year>\d{{4}})\b)?""",
    re.VERBOSE | re.I,
)
_NUMERIC_DATE = re.compile(r"(?<![\w./-])(?:\d{4}([-/.])\d\d?\1\d\d?|\d\d?([-/.])\d\d?\2\d{4})(?![-/.]?\d)")

_HAN, _KATAKANA, _HIRAGANA = "\u3005\u3400-\u9fff", "\u30a1-\u30fa\u30fc", "\u3041-\u309f"
_SOUTH_EAST_ASIAN = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"  # Thai, Lao, Burmese and Khmer
_VOWEL_SIGNS = "\u0e31\u0e34-\u0e3a\u0e47-\u0e4e\u0eb1\u0eb4-\u0ebc\u0ec8-\u0ecd\u102b-\u103e\u17b6-\u17d3"
# A run of Chinese characters is one name until a function word or a common suffix interrupts it. So Beijing is
# found in 首都是北京市, but India (印度) is not in Indonesia (印度尼西亚), nor Kyoto (京都) in Tokyo (東京都).
_CHINESE_BREAK = (
    "首都|答案|作者|先生|女士|或者|[还還]是|[是为為在于於的了和与與或及叫即由到从從有不也就这這那吧吗嗎呢所被]"
    "|[写寫创創发發位属屬说說]|[市省都县縣府州区區年月日号號个個人语語]"
)
_KOREAN_COPULA = r"(?:입니다|이에요|예요|이다)\b"
_WORD = re.compile(
    rf"""{_CHINESE_BREAK} | (?:(?!{_CHINESE_BREAK})[{_HAN}])+ | [{_KATAKANA}]+ | [{_HIRAGANA}]
      | [{_SOUTH_EAST_ASIAN}][{_VOWEL_SIGNS}]*
      | [^\W\d]{{1,2}}(?:[+\#♭]+|-(?!\w))   # C++, F#, AB-
      | (?:(?<![\w-])-(?=\d))?              # -40, but not 1914-1918
        (?: (?<![\d/])\d{{1,3}}[/:](?=\d{{1,3}}(?!\d)) | (?<=\d)\.(?=\d)  # 2/3, 3:37, 3.14
          | [\u0900-\u0dff]                 # \w omits Indic vowel signs
          | (?!(?<=\w){_KOREAN_COPULA})[^\W_{_HAN}{_KATAKANA}{_HIRAGANA}{_SOUTH_EAST_ASIAN}] )+""",
    re.VERBOSE,
)


def respell(text: str) -> str:
    """Without accents, with numbers in digits, and with dates as "19 March 1932". Case and punctuation stay."""
    text = _ACCENT.sub("", unicodedata.normalize("NFKD", text)).translate(_PLAIN)
    text = _in_digits(_JOINER.sub("", unicodedata.normalize("NFC", text)))
    if not re.search(r"\d", text):
        return text
    text = _NAMED_DATE.sub(_named_date, _NUMERIC_DATE.sub(_numeric_date, text))
    text = _PERCENT.sub("%", text)
    text = _UNIT.sub(r" \1", _MINUS.sub("-", text))
    return _DECIMAL.sub(_shortest, _FRACTION.sub(_as_decimal, text))


def words(text: str) -> list[re.Match[str]]:
    """The words of a respelt text, each with its place."""
    return list(_WORD.finditer(text))


def _in_digits(text: str) -> str:
    from text_to_num import alpha2digit

    scaled = _SCALED.sub(lambda found: f"{Decimal(found[1]) * _SCALES[found[2].casefold()]:f}", text)
    digits: str = alpha2digit(scaled, "en", threshold=0)
    return digits if re.search(r"\d", text) else _SPOKEN_YEAR.sub(r"\1\2", digits)


def _shortest(decimal: re.Match[str]) -> str:
    """.50 as 0.5, and 1989.0 as 1989."""
    return f"{decimal[1] or 0}.{decimal[2]}".rstrip("0").removesuffix(".")


def _as_decimal(fraction: re.Match[str]) -> str:
    """3/4 as 0.75. 9/11 and 6/8 are more often names than quantities, and stay."""
    top, bottom = int(fraction[1]), int(fraction[2])
    return str(top / bottom) if top < bottom and gcd(top, bottom) == 1 and 1000 % bottom == 0 else fraction[0]


def _named_date(date: re.Match[str]) -> str:
    day = re.sub(r"^0|\D", "", date["before"] or date["after"] or "")
    short = (date["first"] or date["second"])[:3].casefold()
    month = next((name for name in _MONTHS if name.casefold().startswith(short)), short)
    return " ".join(filter(None, (day, month, date["year"])))


def _numeric_date(date: re.Match[str]) -> str:
    """05/06/1994 is one day in Britain and another in America, so it stays as it is."""
    from dateutil.parser import parse

    try:
        day, *others = {parse(date[0], dayfirst=order) for order in (False, date[2] is not None)}
    except ValueError:
        return date[0]
    return date[0] if others else f"{day.day} {_MONTHS[day.month - 1]} {day.year}"
