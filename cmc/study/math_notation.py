"""Find the mathematical expressions in a text, and convert them to LaTeX."""

import re
import unicodedata
from collections.abc import Callable

from cmc.study.replies import BRACED_CONTENT, unwrap_text_commands

NUMBER = r"-?\d+(?:\.\d+)?"
# The text between a pair of parentheses, if it has an "=". It may have one level of nested parentheses.
PARENTHESIZED_EQUATION = r"(?:[^()=\n]|\([^()]*\))*+=(?:[^()\n]|\([^()]*\))*+"

_SUPERSCRIPTS = "⁰¹²³⁴⁵⁶⁷⁸⁹⁻"
_VULGAR_FRACTIONS = "¼-¾⅐-⅞"
_YEAR = r"(?:1[5-9]|20)\d\d\b"
_FUNCTIONS = "sqrt|pi|sin|cos|tan|log|ln"
_TEXT = r"\\(?:text[a-z]{0,6}|mbox|mathrm)\s*\{[^{}]*\}"
_SYMBOL_COMMANDS = str.maketrans(
    {"π": r"\pi ", "∞": r"\infty ", "±": r"\pm ", "≤": r"\le ", "≥": r"\ge ", "≈": r"\approx ", "°": r"^\circ "}
    | {"\u00d7": r"\times ", "·": r"\cdot ", "÷": "/", "\u2212": "-", "\u222a": r"\cup "}
)
_SCALE_EXPONENTS = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
# JSON decodes an unescaped \frac, \boxed, \times or \right to a control character and the remaining letters.
_DECODED_COMMAND = re.compile(r"\f(?=rac)|\x08(?=[a-z])|\t(?=imes|ext|heta|frac|an\b)|\r(?=ight)")
_ESCAPES = {"\f": r"\f", "\x08": r"\b", "\t": r"\t", "\r": r"\r"}

# Notation whose meaning word matching loses. Dates, ranges, scores and codes (1914-1918, 9/11, B-52) have none.
_NOTATION = re.compile(
    rf"""\\[a-zA-Z!,;%$ {{] | [\^√π∞±≤≥{_VULGAR_FRACTIONS}] | [\d)][{_SUPERSCRIPTS}] | \b[a-z][{_SUPERSCRIPTS}]
      | sqrt | \d\ ?pi\b | \bpi/ | \d_[\d{{] | \d[eE]-?\d+$ | \d\ \d+/\d | \d\ /\ \d | \d\*\*\d
      | (?<![\d/])(?:\d{{1,3}}/(?!{_YEAR})\d{{4}} | (?!{_YEAR})\d{{4,}}/\d)
      | [(\[]\ ?-?[\d./]+,\ ?-?\d
      | (?<![A-Za-z])[a-z]\)?(?:\ ?[+=<>*]\ ?|\ -\ |[-/](?=\d+\b|\())[-(\da-z]
      | \d\ ?[+<>]\ ?\d*[a-z]\b | \d(?:[-/]|\ -\ )\d*[a-z]\b | \d[a-z]\ ?-\ ?\d*(?:\d|[a-z]\b)""",
    re.VERBOSE,
)
_NOTATION_CHARACTER = re.compile(rf"[-\d\\^+=<>*/(\f\x08\t\r√π∞±≤≥{_SUPERSCRIPTS}{_VULGAR_FRACTIONS}]")
_PROSE_WORD = re.compile(rf"(?<![\\A-Za-z])(?!(?:{_FUNCTIONS})\b)(?:[A-Za-z]{{4,}}|(?<= )[A-Za-z]{{2,3}}(?= [\w$]))")
_COMMAND_WITH_TEXT = re.compile(rf"{_TEXT}|\\(?:begin|end|operatorname)\{{\w+\}}")
_NUMBER_LIST = re.compile(r"-?[\d./]+(?:(?:, ?| and | or )-?[\d./]+)*|-?\d*[a-fh-ln-rt-z]")
# A quantity whose unit is not in `\text{}`, such as "9.8 m/s^2". Its letters are not variables.
_PLAIN_TEXT_UNIT = re.compile(r"[^\\=]*[\w)] (?!pi$)°?[A-Za-z]{1,3}(?:/[A-Za-z]+)?(?:\^-?\d|[²³])?")
_PLAIN_NUMBER = re.compile(r"-?\$?(?:\d{1,3}(?:,\d{3})+|\d*)(?:\.\d+)?%?")

_OPERATOR = r"[-+*/^=<>±≤≥≈·÷\u00d7\u2212\u222a]"
_TOKEN = rf"""(?: \\begin\{{\w+\}}(?s:.{{0,500}}?)\\end\{{\w+\}} | {_TEXT} | \\(?!boxed|fbox)[a-zA-Z]++
                | \\[{{}}!,;:%$ ]
                | \{{{BRACED_CONTENT}\}} | \d++ | \.(?=\d) | (?<=\d):(?=\d) | (?:{_FUNCTIONS})(?![a-z])
                | (?<![A-Za-z'])[A-Za-z](?![A-Za-z'])
                | (?<=[\d+=^])(?![kcm]m|kg|ft|st|nd|rd|th|[ap]m)[a-z]{{2}}(?![a-z]) | [a-z]{{2,3}}(?=\+)
                | (?!\*\*){_OPERATOR} | (?<=[\w)])\*\*(?=\d) | ,(?=\ ?[-\d\\(]|\ ?[a-z]\b(?!\ [a-z]))
                | [()\[\]_|%°√π∞{_SUPERSCRIPTS}{_VULGAR_FRACTIONS}] | !(?=[/)]) )"""
# Without delimiters, a space continues an expression only next to an operator, a comma or a command.
_SPACE = rf"""(?: (?<={_OPERATOR}|[,(\[√])\ + | \ +(?={_OPERATOR}|[)\]√π{_VULGAR_FRACTIONS}]|\\[a-zA-Z])
                | \ +(?=(?:{_FUNCTIONS})\b)
                | (?<=\d)\ (?=\d+/\d|x\ 10\^) | (?<=\d\ x)\ (?=10\^)
                | (?:(?<=_\d)|(?<=\}}))\ (?=\d) | (?<=[a-z]{{2}})\ (?=[\d({{]|[a-z]\b) )"""
_EXPRESSION = re.compile(
    rf"""\\(?:boxed|fbox)\s*\{{(?P<boxed>{BRACED_CONTENT})\}}
      | (?<!\\)\$\$?(?P<dollars>(?:\\.|[^$\\]){{1,500}}+)\$\$?(?!\d)
      | \\[(\[](?P<brackets>(?:\\[^)\]]|[^\\]){{1,500}}+)\\[)\]]
      | (?P<word>[A-Za-z]{{2,}}+(?<!sqrt)(?<!\bpi)(?<!\bsin|\bcos|\btan|\blog)(?<!\bln)(?!\+)
                 (?:\^\{{?\d\}}?|[²³])? | (?<=\d\ )m(?:\^\{{?\d\}}?|[²³]))
      | (?P<bare>(?![*_,)\]]|-\ ){_TOKEN}(?:{_SPACE}?{_TOKEN})*+)""",
    re.VERBOSE,
)
_ADJACENT_BOXES = re.compile(
    rf"\\boxed\{{({BRACED_CONTENT})\}}[\s$]*(?:,|,? ?(?:and|or|\\text\{{ ?(?:and|or) ?\}}))[\s$]*\\boxed\{{"
)
SCALE_WORD = rf"(?i:{'|'.join(_SCALE_EXPONENTS)})\b"
_BOX_WITH_SUFFIX = re.compile(
    rf"""\\boxed\{{(?P<content>{BRACED_CONTENT})\}} (?P<delimiter>\ ?(?:\$\$?|\\[)\]]))? (?:\ |~|\\[,;: ])*+
         (?: \\(?:text|mbox|mathrm)\{{\ ?(?!and\b|or\b)(?P<text>[A-Za-z. ]+)\}}
           | (?<=\ )(?!and\b|or\b)(?P<word>[A-Za-z]+)\b )""",
    re.VERBOSE,
)
# A product of variables (mx), a chemical symbol (Ca) or a charge, which `_EXPRESSION` cannot tell from prose.
_AMBIGUOUS_NOTATION = re.compile(rf"(?<![\\A-Za-z])(?!{_FUNCTIONS})[A-Za-z]{{2}}|[-+⁺⁻]$")
_ADJACENT_WORD = rf"(?!(?:{_FUNCTIONS})\b)[A-Za-z']{{2,}}"


def restore_commands(text: str) -> str:
    """Restore the backslash of each LaTeX command that JSON decoding turned into a control character."""
    return _DECODED_COMMAND.sub(lambda match: _ESCAPES[match[0]], text)


def may_have_notation(text: str) -> bool:
    """A fast necessary condition for `has_notation(restore_commands(text))`."""
    return _NOTATION_CHARACTER.search(text) is not None


def has_notation(text: str) -> bool:
    return _NOTATION.search(text) is not None


def is_plain_number(text: str) -> bool:
    return _PLAIN_NUMBER.fullmatch(text.strip()) is not None


def extract_number(alias: str) -> str | None:
    """Return "35" for `35^\\circ` or `\\$35`, and None if `alias` is not a single number."""
    number = re.sub(r"\^\{?\\circ\}?$|\\%$", "", convert_to_latex(alias))
    return number if is_plain_number(number) else None


def is_expression(alias: str) -> bool:
    """Whether an accepted answer can be compared by value: notation, numbers or a monomial, without prose."""
    if _NUMBER_LIST.fullmatch(alias) or is_plain_number(alias):
        return any(map(str.isalnum, alias))
    if not has_notation(alias) or _has_prose(alias) or _PLAIN_TEXT_UNIT.fullmatch(alias):
        return False
    outside_text = _COMMAND_WITH_TEXT.sub("", alias)
    return re.search(r"[\w\\√∞]", outside_text) is not None


def delimit_alias(text: str, alias: str) -> str:
    """Add math delimiters to each occurrence of an ambiguous `alias` that is not part of a longer expression."""
    alias = alias.strip().removesuffix(".")
    if "$" in alias or not _AMBIGUOUS_NOTATION.search(_COMMAND_WITH_TEXT.sub("", alias)):
        return text
    alias_pattern = " ?".join(map(re.escape, alias.replace(" ", "")))
    prefix = rf"""(?:^|[:=] |(?<![\w\\]){_ADJACENT_WORD},? )(?:\*\*|")?"""
    suffix = rf"""(?:\*\*|")?(?:\.?$|[.;] |,? \(?{_ADJACENT_WORD})"""
    return re.sub(rf"({prefix})({alias_pattern})(?={suffix})", r"\1\\(\2\\)", text, flags=re.MULTILINE)


def move_units_into_boxes(text: str, scale_words_only: bool) -> str:
    """Rewrite `\\boxed{10} cm` as `\\boxed{10\\text{ cm}}`, because only a box's content is graded."""

    def move_unit(match: re.Match[str]) -> str:
        content = match["content"]
        unit = match["text"] or match["word"]
        is_quantity = any(map(str.isdigit, content)) and not _has_prose(content)
        if not is_quantity or (scale_words_only and not re.match(SCALE_WORD, unit)):
            return match[0]
        return rf"\boxed{{{content}\text{{ {unit}}}}}{match['delimiter'] or ''}"

    return _BOX_WITH_SUFFIX.sub(move_unit, text)


def replace_expressions(text: str, replace: Callable[[str, bool], str]) -> str:
    """Replace each expression by `replace(expression, is_delimited)`. A `\\boxed{}` stays around its replacement."""

    def replace_match(match: re.Match[str]) -> str:
        if match["word"]:
            return match[0]
        if match["bare"]:
            expression = _trim_expression(match["bare"])
            if not re.search(rf"[\d\\π∞{_VULGAR_FRACTIONS}]|[a-z][-/][a-z]|pi", expression) and not has_notation(
                expression
            ):
                return match[0]
            return match[0].replace(expression, replace(expression, False), 1)
        content = match["boxed"] or match["dollars"] or match["brackets"] or ""
        if "\\boxed" in content or _has_prose(content):
            replacement = replace_expressions(content, replace)
        elif re.search(r"[\w\\]", _COMMAND_WITH_TEXT.sub("", content)):
            expression = content.strip().rstrip(".,")
            replacement = content.strip().replace(expression, replace(expression, True), 1)
        else:
            replacement = replace_expressions(unwrap_text_commands(content), replace)
        return replacement if match["boxed"] is None else f"\\boxed{{{replacement}}}"

    # "\boxed{1} and \boxed{2}" is one answer with two elements.
    merge_count = 1
    while merge_count:
        text, merge_count = _ADJACENT_BOXES.subn(r"\\boxed{\1, ", text)
    return _EXPRESSION.sub(replace_match, text)


def convert_to_latex(expression: str) -> str:
    """Rewrite Unicode and plain-text notation as LaTeX, and remove spacing commands and math delimiters."""
    latex = re.sub(r"\\?\$|(?<!\\)\\[()\[\]]|,\\!\s*", "", expression)
    latex = re.sub(r"(?<!\\)\\[,;: ]|\\q?quad|~", " ", latex)
    latex = re.sub(r"(?<=\d)\{,\}", "", latex).replace("\\mbox", "\\text").replace("**", "^")
    latex = re.sub(f"[{_SUPERSCRIPTS}]+", lambda match: f"^{{{unicodedata.normalize('NFKC', match[0])}}}", latex)
    latex = re.sub(f"[{_VULGAR_FRACTIONS}]", _convert_vulgar_fraction, latex)
    latex = re.sub(r"(?<=\d) ?x ?(?=10\^)", r"\\times", latex)
    latex = re.sub(r"√ ?(\([^()]*\)|[\d.]+|\w)", r"\\sqrt{\1}", latex)
    latex = re.sub(r"(?<![\\a-z])(pi|sin|cos|tan|log|ln)(?![a-z])", r"\\\1", latex)
    latex = re.sub(r"(?<![\\a-z])sqrt ?(\([^()]*\)|[\d.]+)", r"\\sqrt{\1}", latex)
    for scale, exponent in _SCALE_EXPONENTS.items():
        latex = re.sub(rf"\\text\{{ ?{scale}\b", rf"\\cdot10^{{{exponent}}}\\text{{", latex, flags=re.IGNORECASE)
    latex = latex.replace(r"\text{}", "")
    return latex.translate(_SYMBOL_COMMANDS).strip().removesuffix(".")


def _convert_vulgar_fraction(match: re.Match[str]) -> str:
    numerator, denominator = unicodedata.normalize("NFKC", match[0]).split("\u2044")
    return rf"\frac{{{numerator}}}{{{denominator}}}"


def _has_prose(text: str) -> bool:
    return _PROSE_WORD.search(_COMMAND_WITH_TEXT.sub("", text)) is not None


def _trim_expression(expression: str) -> str:
    """Remove the sentence's punctuation and unbalanced parentheses from the ends of an undelimited expression."""
    expression = expression.rstrip(" ,([*_-+=/")
    if re.fullmatch(rf"\({PARENTHESIZED_EQUATION}\)", expression):
        return expression[1:-1]
    bracket_balance = sum(map(expression.count, "([")) - sum(map(expression.count, ")]"))
    if bracket_balance > 0:
        return expression.removeprefix("(")
    if bracket_balance < 0:
        return expression.removesuffix(")")
    return expression
