"""A subprocess that compares LaTeX expressions with math-verify. `math_client` starts it as a script.

It prints "ready", and then answers each stdin line, the JSON list [expected, actual], with a `Comparison` value.
It imports nothing from `cmc`, so that it starts without PyTorch.
"""

import faulthandler
import json
import logging
import os
import re
import sys
from fractions import Fraction
from functools import lru_cache
from typing import Any

import sympy
from latex2sympy2_extended import NormalizationConfig, latex2sympy, normalize_latex
from math_verify import verify
from sympy.physics import units

MAX_ADDRESS_SPACE_BYTES = 2 * 1024**3
RELATIVE_TOLERANCE = 1e-5  # accepts 0.333333 for 1/3
MAX_ROUNDING_ERROR = 0.02  # relative: 0.33 is 1/3 rounded, and 0.3 is not

# The library's `units` option deletes trailing variables: it reads 2m and 2t as 2.
_NORMALIZATION = NormalizationConfig(basic_latex=True, units=False, malformed_operators=True, nits=False, boxed="none")
_UNIT_SUFFIX = re.compile(r"(?<=\S)\s*\\text\{([^{}\d]*)\}(?:\^\{?\d\}?)?$")
_BASE_SUFFIX = re.compile(r"(?<=^[\dA-F])([\dA-F.]*)_\{?(\d+)\}?$")
_REPEATING_DECIMAL = re.compile(r"(\d*\.\d*)\\overline\{(\d+)\}")
# Forms that the parser rejects or misreads, with their replacements.
_REWRITES = (
    (r"(?<=\d) +(?=\d{3}(?![\d/]))", ""),  # 12 500
    (r"(?<=\d) +(\d+)/(\d+)", r"\\frac{\1}{\2}"),  # 1 1/2
    (r"(?<![_^\d])(\d+) *(?=\(|\\binom)", r"\1\\cdot"),  # 2(3) would be parsed as the mixed number 2 + 3
    (r"(?<=\d)[eE]([-+]?\d+)$", r"\\cdot10^{\1}"),
    (r"(?<!\d)\.(?=\d)", "0."),
    (r"\^\s*(?:\\circ|\{\\circ\})|\\degree", ""),
    (r"\^(-\d+)", r"^{\1}"),
)
# The parser would read the time 4:30 as a quotient, and "2 3" as a mixed number.
_UNPARSEABLE = re.compile(r":|\d +\d")


def convert_repeating_decimal(match: re.Match[str]) -> str:
    prefix, period = match.groups()
    prefix_length = len(prefix.partition(".")[2])
    value = Fraction(f"0{prefix}0") + Fraction(int(period), (10 ** len(period) - 1) * 10**prefix_length)
    return rf"\frac{{{value.numerator}}}{{{value.denominator}}}"


def split_suffixes(latex: str) -> tuple[str, str, str]:
    """Return the normalized expression, its unit and its numeral base. An absent unit or base is ""."""
    latex = normalize_latex(latex, _NORMALIZATION).strip()
    unit = ""
    while unit_match := _UNIT_SUFFIX.search(latex):
        unit = unit_match[1].strip()
        latex = latex[: unit_match.start()]
    base = ""
    if base_match := _BASE_SUFFIX.search(latex):
        base = base_match[2]
        latex = latex[: base_match.end(1)]
    latex = _REPEATING_DECIMAL.sub(convert_repeating_decimal, latex)
    for pattern, replacement in _REWRITES:
        latex = re.sub(pattern, replacement, latex)
    return latex.strip(), unit, base


def get_unit(name: str) -> str | None:
    """Return the canonical name of a unit ("cm" gives "centimeter"), or None if `name` is not a known unit."""
    name = name.replace(".", "").lower()
    if name in ("am", "pm"):
        return name
    quantity = getattr(units, name, None)
    return str(quantity) if isinstance(quantity, units.Quantity) else None


@lru_cache(maxsize=256)
def parse_latex(latex: str) -> Any:
    """Use the LaTeX grammar only: `math_verify.parse` can pass text to SymPy's `parse_expr`, which calls `eval`."""
    if _UNPARSEABLE.search(latex):
        raise ValueError(f"{latex!r} is not a single expression.")
    return latex2sympy(latex, normalization_config=None)


def compute_relative_error(expected: Any, actual: Any) -> float | None:
    """Return None unless both expressions are finite numbers."""
    if not all(isinstance(value, sympy.Expr) and value.is_number for value in (expected, actual)):
        return None
    expected_value = sympy.N(expected.doit(), 30)
    actual_value = sympy.N(actual.doit(), 30)
    if not (expected_value.is_finite and actual_value.is_finite and expected_value):
        return None
    return float(abs(expected_value - actual_value) / abs(expected_value))


def is_rounding(decimal_text: str, value: Any) -> bool:
    """Whether `decimal_text` is a decimal fraction that equals `value` to within half of its last digit."""
    if not re.fullmatch(r"-?\d+\.\d+", decimal_text):
        return False
    last_digit = 10.0 ** -len(decimal_text.partition(".")[2])
    return bool(abs(sympy.N(value.doit()) - float(decimal_text)) <= last_digit / 2)


def compare_expressions(expected_latex: str, actual_latex: str) -> str:
    expected_text, expected_unit, expected_base = split_suffixes(expected_latex)
    actual_text, actual_unit, actual_base = split_suffixes(actual_latex)
    unit_names = {get_unit(expected_unit), get_unit(actual_unit)} - {None}
    bases = {expected_base, actual_base} - {""}
    if len(unit_names) > 1 or len(bases) > 1:
        return "different"
    if expected_text.split() == actual_text.split():
        return "equal"

    expected = parse_latex(expected_text)
    actual = parse_latex(actual_text)
    has_percentage_mismatch = ("%" in expected_text) != ("%" in actual_text)  # `verify` equates 25% and 25
    relative_error = None if has_percentage_mismatch else compute_relative_error(expected, actual)
    # The tolerance of `verify` is absolute, so on its own it equates all numbers below 5e-7.
    can_be_equal = relative_error is None or relative_error <= RELATIVE_TOLERANCE
    if can_be_equal and verify(expected, actual, allow_set_relation_comp=True, timeout_seconds=None):
        return "equal"
    if relative_error is None or relative_error > MAX_ROUNDING_ERROR or ("." in expected_text and "." in actual_text):
        return "different"
    return "rounded" if is_rounding(actual_text, expected) or is_rounding(expected_text, actual) else "different"


def serve_requests(timeout_seconds: float) -> None:
    """Answer requests until stdin closes. Exit with code 1 if a request exceeds `timeout_seconds`."""
    logging.disable()  # math-verify warns that its own timeout is off
    if sys.platform == "linux":  # the only platform that enforces RLIMIT_AS
        import resource

        _, hard_limit = resource.getrlimit(resource.RLIMIT_AS)
        if hard_limit == resource.RLIM_INFINITY:
            resource.setrlimit(resource.RLIMIT_AS, (MAX_ADDRESS_SPACE_BYTES, hard_limit))
    traceback_descriptor = os.open(os.devnull, os.O_WRONLY)
    print("ready", flush=True)
    for line in sys.stdin:
        expected, actual = json.loads(line)
        # The watchdog is a C thread, so it also fires during integer arithmetic that holds the GIL.
        faulthandler.dump_traceback_later(timeout_seconds, exit=True, file=traceback_descriptor)
        try:
            comparison = compare_expressions(expected, actual)
        except Exception:  # the parser raises the base class for a syntax error
            comparison = "different"
        faulthandler.cancel_dump_traceback_later()
        print(comparison, flush=True)


if __name__ == "__main__":
    serve_requests(float(sys.argv[1]))
