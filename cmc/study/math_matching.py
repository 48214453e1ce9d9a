"""Replace the expressions of a reply by tokens that word matching can grade.

1. `MaskedReply.from_text` replaces each expression by an indexed placeholder, which is a single word.
2. The caller selects the final answer in the masked text, as it does in any reply.
3. `MaskedReply.resolve_placeholders` compares the expressions in that answer with the aliases by value.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from cmc.study.math_client import Comparison, compare_expressions
from cmc.study.math_notation import (
    NUMBER,
    PARENTHESIZED_EQUATION,
    SCALE_WORD,
    convert_to_latex,
    has_notation,
    is_plain_number,
    move_units_into_boxes,
    replace_expressions,
)
from cmc.study.restatements import OR_SEPARATOR

# Each token has a digit, because the final answer to a calculation is the last sentence that has one.
EQUAL_TOKEN = "1xequal"
_TOKENS = {Comparison.EQUAL: EQUAL_TOKEN, Comparison.ROUNDED: "0xrounded", Comparison.DIFFERENT: "0xdifferent"}
_PLACEHOLDER = re.compile(r"\b(\d+)xexpression\b(?=(?: (?!and\b|or\b)([A-Za-z]+))?)")
_PLACEHOLDER_LIST = re.compile(r"\d+xexpression(?:(?:,|,? and|,? or) +\d+xexpression)+")
_LISTED_EQUATION = re.compile(r"(?<=xexpression)(,|,? and|,? or) += ")
_NEGATED_EQUATION = re.compile(r"(?<=\bnot )= (?=\d+xexpression)")
_ROUNDED_ALTERNATIVE = re.compile(rf"{OR_SEPARATOR}0xrounded|0xrounded{OR_SEPARATOR}")
_EXPLANATION = re.compile(r"(?<=xexpression)\b(?:(?! or ).){0,80}?\b(?:because|since|as|where|when|which)\b.*")
_SCALED_PLACEHOLDER = re.compile(rf"\b(\d+)xexpression((?: {SCALE_WORD})+)")
# In "It is 4 (4^2 = 16)", the equation justifies the value before it and is not a later step.
_JUSTIFIED_VALUE = re.compile(
    rf"((?:^|\bis |[:=] )[^\s\d]{{0,12}}\d\S{{0,40}}(?: [a-z]+)?) \((?!or\b){PARENTHESIZED_EQUATION}\)", re.MULTILINE
)
_ARITHMETIC = re.compile(rf"{NUMBER}(?:\s*(?:[-+*]|\\times|\\cdot)\s*{NUMBER})+")
_MAX_EXPRESSION_COUNT = 8  # per reply
_MAX_EXPRESSION_LENGTH = 500  # characters


@dataclass(frozen=True)
class MaskedReply:
    text: str
    expressions: list[str]

    @staticmethod
    def from_text(reply: str, keep_numbers: bool) -> "MaskedReply":
        """With `keep_numbers`, numbers and undelimited arithmetic stay in the text."""
        expressions: list[str] = []

        def mask_expression(expression: str, is_delimited: bool) -> str:
            needs_parser = not is_plain_number(expression) if is_delimited else has_notation(expression)
            if keep_numbers and not needs_parser:
                return expression
            expressions.append(expression)
            placeholder = f"{len(expressions) - 1}xexpression"
            return f"= {placeholder}" if "=" in expression else placeholder

        def append_scale_words(match: re.Match[str]) -> str:
            index = int(match[1])
            if index < len(expressions):
                expressions[index] += "".join(rf"\text{{ {word}}}" for word in match[2].split())
            return f"{index}xexpression"

        reply = _JUSTIFIED_VALUE.sub(r"\1", reply)
        reply = move_units_into_boxes(reply, scale_words_only=keep_numbers)
        masked_text = replace_expressions(reply, mask_expression)
        masked_text = _SCALED_PLACEHOLDER.sub(append_scale_words, masked_text)
        masked_text = _NEGATED_EQUATION.sub("", masked_text)
        # An "=" marks a step of a calculation, but "x = 1 or x = 2" is one step.
        return MaskedReply(_LISTED_EQUATION.sub(r"\1 ", masked_text), expressions)

    def resolve_placeholders(self, final_answer: str, aliases: Sequence[str]) -> str:
        """Replace each placeholder in `final_answer` by EQUAL_TOKEN if it equals an alias, or by another token."""
        final_answer = _EXPLANATION.sub("", final_answer)
        compared_indices = [match[1] for match in _PLACEHOLDER.finditer(final_answer)][-_MAX_EXPRESSION_COUNT:]

        def resolve_list(match: re.Match[str]) -> str:
            elements = ", ".join(map(self._get_expression, _PLACEHOLDER.finditer(match[0])))
            list_aliases = [alias for alias in aliases if re.search(r",|\\pm|\b(?:and|or)\b", alias)]
            return EQUAL_TOKEN if _compare_with_aliases(elements, list_aliases) is Comparison.EQUAL else match[0]

        def resolve_placeholder(match: re.Match[str]) -> str:
            if match[1] not in compared_indices:
                return _TOKENS[Comparison.DIFFERENT]
            return _TOKENS[_compare_with_aliases(self._get_expression(match), aliases, match[2] or "")]

        resolved = _PLACEHOLDER_LIST.sub(resolve_list, final_answer)
        resolved = _PLACEHOLDER.sub(resolve_placeholder, resolved)
        return _ROUNDED_ALTERNATIVE.sub("", resolved)

    def _get_expression(self, placeholder: re.Match[str]) -> str:
        index = int(placeholder[1])
        return self.expressions[index] if index < len(self.expressions) else ""


def _compare_with_aliases(expression: str, aliases: Sequence[str], next_word: str = "") -> Comparison:
    """Return the closest comparison with any alias. `next_word` follows `expression`, and may be its unit."""
    if len(expression) > _MAX_EXPRESSION_LENGTH:
        return Comparison.DIFFERENT
    suffix = rf"\text{{ {next_word}}}" if next_word else ""
    actual = convert_to_latex(expression + suffix)
    comparisons = {
        compare_expressions(expected, candidate)
        for expected in map(convert_to_latex, aliases)
        for candidate in _list_candidates(actual, expected)
    }
    return next((comparison for comparison in Comparison if comparison in comparisons), Comparison.DIFFERENT)


def _list_candidates(actual: str, expected: str) -> list[str]:
    """Return the parts of `actual` that can be its result: both sides of `\\approx`, and the end of an equation."""
    candidates = actual.split("\\approx")
    if "=" not in expected and not re.search(r",.*=|\\pm|\b(?:or|and)\b", actual):
        candidates = [re.split(r"(?<![<>!])=", candidate)[-1] for candidate in candidates]
    candidates = [candidate.strip() for candidate in candidates]
    if is_plain_number(expected):  # "125 \times 100" repeats the question whose answer is 12500
        return [candidate for candidate in candidates if not _ARITHMETIC.fullmatch(candidate)]
    return candidates
