"""Grading of mathematical notation."""

import random
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import pytest

from cmc.study import math_client
from cmc.study.grading import chosen_option, grade
from cmc.study.math_client import Comparison, MathClient
from cmc.study.questions import Question
from cmc.study.replies import final_answer

REPLY_TEMPLATES = ["{}", "${}$", r"So it is \boxed{{{}}}.", r"The answer is \({}\).", "Answer: {}", "x = {}"]


def is_correct(reply, alias):
    return grade(Question("?", (alias,)), reply, "word")


@pytest.mark.parametrize(
    ("reply", "alias"),
    [
        (r"\boxed{\frac12}", r"\dfrac{1}{2}"),
        ("0.5", r"\frac{1}{2}"),
        ("½", r"\frac{1}{2}"),
        (r"\boxed{\frac{1}{2}}", "1/2"),
        (r"It is **$\frac{1}{2}$**.", "0.5"),
        ("0.333333", r"\frac13"),
        ("1 1/2", r"\frac{3}{2}"),
        (r"\boxed{1\frac{1}{2}}", "1.5"),
        ("5√2", r"\sqrt{50}"),
        ("It is 5*sqrt(2) cm long.", r"5\sqrt2"),
        ("π/2", r"\frac{\pi}{2}"),
        ("2 pi", r"2\pi"),
        ("6 + 2x", "2x+6"),
        ("x² - 1", "x^2-1"),
        (r"\boxed{2(3)}", r"\sqrt{36}"),
        ("It is 35 degrees.", r"35^\circ"),
        ("35°", r"35^{\circ}"),
        (r"$35^\circ$", "35"),
        ("thirty-five", r"35^\circ"),
        ("12,500", r"12,\!500"),
        (r"\boxed{12\,500}", "12500"),
        ("$18.90", r"\$18.90"),
        (r"\boxed{\$18.90}", "18.9"),
        ("25%", r"25\%"),
        (r"\boxed{25\%}", "25"),
        ("25 cm²", "25"),
        ("25 m^2", "25"),
        (r"\boxed{25 \text{ cm}^2}", "25"),
        (r"\boxed{5}", r"5\text{ cm}"),
        ("5 centimeters", r"5\text{ cm}"),
        (r"\boxed{5\text{ million}}", "5000000"),
        ("3e8", r"3\times10^8"),
        (r"\boxed{1010}", "1010_2"),
        ("(3, -4)", r"\left(3,-4\right)"),
        (r"\boxed{2, -1}", "-1,2"),
        (r"$\boxed{2}$ and $\boxed{-1}$", "-1,2"),
        ("$x = 2$ or $x = -1$", "-1, 2"),
        (r"\boxed{1+\sqrt2, 1-\sqrt2}", r"1\pm\sqrt{2}"),
        (r"\boxed{2 \le x < 5}", "[2,5)"),
        (r"\boxed{y = 3 + 2x}", "y=2x+3"),
        (r"\boxed{\begin{pmatrix} 0.5 \\ 2 \end{pmatrix}}", r"\begin{pmatrix}1/2\\2\end{pmatrix}"),
        (r"\boxed{\frac{1}{\sqrt{\frac{2^{2}}{1}}}}", "0.5"),
        ("It points east.", r"\text{east}"),
        (r"\boxed{\text{Lima}}", "Lima"),
        (r"\boxed{4:30 \text{ p.m.}}", r"4:30\text{ pm}"),
        ("The answer is:\n\\[\n\\frac{2}{5}\n\\]", "0.4"),
        (r"Half is $\frac{1}{2}$, so she has 12 left.", "12"),
        (r"$\sqrt{2} \approx 1.41$", r"\sqrt2"),
        (r"$\frac{1}{3}$, or about 0.33", r"\frac13"),
        (r"$\frac{1}{4}$ or 0.25", "0.25"),
        ("\frac{1}{2}", "0.5"),  # JSON decodes \f to a form feed
        ("E = mc^2", "E=mc^2"),
        ("a/b", r"\frac{a}{b}"),
        ("3 x 10^8", r"3\times10^8"),
        (r"\boxed{0.1\overline{6}}", r"\frac16"),
        ("It is 9.8 m/s².", "9.8 m/s²"),
        ("It is 5.77 \u00d7 10^-3 mol/L.", "5.77 \u00d7 10^-3 mol/L"),
        (r"\boxed{8x-1}", "8x -1"),
        (r"\boxed{0.5 + i}", r"\frac{1}{2} + i."),
        ("the 2016/17 season", "2016"),
        ("16 (4^2 = 16)", "16"),
        ("The answer is 16 (4^2 = 16).", "16"),
        (r"16 (4 \times 4 = 16)", "16"),
        ("4 (4^2 = 16)", "4"),
        ("The radius is 5 (r = 5, d = 10)", "5"),
        ("The square of 4 (4^2 = 16)", "16"),
        ("The answer is y = mx + b.", "y = mx + b"),
        ("It is **y=mx+b**, where m is the slope.", "y = mx + b"),
        ("The law is PV = nRT.", "PV = nRT"),
        ("The ion is Ca^2+", "Ca^2+"),
        ("It is Fe³+ (ferric iron).", "Fe³+"),
        (r"\boxed{10} \text{ m}", r"10\text{ m}"),
        (r"$\boxed{10}$ meters", r"10\text{ m}"),
        (r"So $\boxed{\frac12}$ is the answer.", "0.5"),
        (r"\frac{1}{2} million", "500000"),
        ("5 million dollars", r"5\text{ million}"),
        (r"\boxed{5} million", "5000000"),
        (r"\boxed{all real numbers except 1}", "all real numbers except 1"),
        ("All except 2 left, so 2 remain.", "2"),
    ],
)
def test_equal_expressions_are_correct(reply, alias):
    assert is_correct(reply, alias)


@pytest.mark.parametrize(
    ("reply", "alias"),
    [
        (r"\boxed{\frac{2}{1}}", r"\frac{1}{2}"),
        (r"-\frac{1}{2}", r"\frac{1}{2}"),
        ("0.33", r"\frac13"),
        (r"\boxed{0.0000002}", r"10^{-7}"),
        (r"6.6\times10^{-34}", r"3.3\times10^{-34}"),
        (r"\boxed{2m}", "2"),
        (r"\boxed{2k+1}", "2k"),
        ("x + 5", "5"),
        ("2x+6+y", "2x+6"),
        ("5²", "52"),
        (r"\boxed{5!}", "5"),
        ("the square root of 5", "5"),
        ("two thirds", "2"),
        ("3 over 4", "3"),
        ("1234/5678", "1234"),
        ("1/1024", "1"),
        ("1 1/2", r"11/2"),
        (r"\boxed{-x}", "x"),
        ("x = 2 or x = 3", "3"),
        (r"\boxed{A, B, E}", r"\text{E}"),
        ("(3, 4)", "3"),
        ("(4, 3)", "(3,4)"),
        (r"\boxed{[2,5]}", "[2,5)"),
        (r"\boxed{x > 2}", "2"),
        (r"\boxed{x \ge 2}", "x>2"),
        (r"\boxed{2}", "-1,2"),
        (r"\boxed{\pm 2}", "2"),
        (r"\boxed{1010_3}", "1010_2"),
        (r"\boxed{5\text{ m}}", r"5\text{ cm}"),
        (r"\boxed{5\text{ million}}", "5"),
        (r"\boxed{2:15}", r"4:30\text{ p.m.}"),
        (r"\boxed{4:30\text{ a.m.}}", r"4:30\text{ p.m.}"),
        (r"\boxed{1915-1919}", "1914-1918"),
        (r"\boxed{\text{teas}}", r"\text{east}"),
        (r"\boxed{125 \times 100}", "12500"),
        (r"Not $\frac{1}{2}$", r"\frac12"),
        (r"$\frac{1}{2}$ or $\frac{1}{3}$", r"\frac12"),
        (r"$\boxed{1}$ or $\boxed{2}$", "2"),
        (r"\boxed{1 \text{ or } 2}", "2"),
        (r"The answer is $\frac{3}{4}$, since 3 pens are red.", "3"),
        (r"$\frac{1}{2} + \frac{1}{4} = \frac{3}{4}$", r"\frac12"),
        (r"We get $\frac12$, so \boxed{2}", r"\frac12"),
        (r"\boxed{\frac{1}{0}}", r"\frac{2}{0}"),
        (r"\boxed{\frac{1}{", "1"),
        (r"\boxed{}", r"\frac12"),
        ("4 (4^2 = 16)", "16"),
        ("The answer is y = mx + b + 1.", "y = mx + b"),
        ("The answer is 2y = mx + b.", "y = mx + b"),
        ("It is not y = mx + b.", "y = mx + b"),
        ("The ion is Ca^2-", "Ca^2+"),
        ("It is Ca^2+ or Mg^2+", "Ca^2+"),
        (r"\boxed{10} \text{ cm}", r"10\text{ m}"),
        (r"$\boxed{10}\,\mathrm{cm}$", r"10\text{ m}"),
        (r"$\boxed{10}$ cm", r"10\text{ m}"),
        (r"\boxed{3}\text{ or }\boxed{4}", "3"),
        (r"\frac{1}{2} million", r"\frac12"),
        (r"$\boxed{\frac{1}{2}}$ Million", r"\frac12"),
        ("5 million", r"5\text{ dollars}"),
        (r"\boxed{all real numbers except 1}", "1"),
        (r"\boxed{\text{all real numbers except } 1}", "1"),
        ("All real numbers except x = 1", "1"),
        (r"Any number but $\frac12$", r"\frac12"),
        (r"\boxed{all integers greater than 1}", "1"),
    ],
)
def test_different_expressions_are_incorrect(reply, alias):
    assert not is_correct(reply, alias)


def test_fraction_matches_only_its_own_value():
    rng = random.Random(0)
    forms = [r"\frac{{{}}}{{{}}}", r"\dfrac{{{}}}{{{}}}", "{}/{}", "{} / {}"]
    for _ in range(40):
        terms = [rng.randint(1, 6) for _ in range(4)]
        reply = rng.choice(REPLY_TEMPLATES).format(rng.choice(forms).format(*terms[:2]))
        assert is_correct(reply, forms[0].format(terms[0] * 3, terms[1] * 3)), reply
        expected = Fraction(*terms[:2]) == Fraction(*terms[2:])
        assert is_correct(reply, forms[0].format(*terms[2:])) == expected, reply


def test_integer_inside_an_expression_is_not_the_answer():
    rng = random.Random(0)
    forms = [r"\frac{{{}}}{{{}}}", r"{}\sqrt{{{}}}", "{}√{}", "{} sqrt({})", "{}^{}", "{}^{{{}}}", r"{}\pi + {}"]
    forms += ["{}x - {}", "({}, {})", "{} / {}", r"{} + {}i", r"\sqrt[{}]{{{}}}", "{} 1/{}", r"\log_{} {}"]
    for form in forms:
        for template in rng.sample(REPLY_TEMPLATES, 3):
            integers = rng.sample([2, 3, 5, 7], 2)
            reply = template.format(form.format(*integers))
            assert not any(is_correct(reply, str(integer)) for integer in integers), reply


def test_worked_solution_keeps_deeply_nested_result():
    result = r"\frac{1}{\sqrt{\frac{2^{2}}{3}}}"
    assert final_answer(rf"Hence $\boxed{{{result}}}$.") == result


def test_option_is_chosen_by_value():
    options = [r"$\frac{1}{2}$", r"$-\frac{1}{2}$", "2", r"$2\sqrt{2}$"]
    replies = ["It is 0.5.", r"\boxed{-\dfrac12}", r"So \boxed{\sqrt{8}}", r"\boxed{\frac{2}{3}}"]
    assert [chosen_option(reply, options) for reply in replies] == [0, 1, 3, None]


def test_threads_receive_their_own_results():
    with ThreadPoolExecutor(4) as executor:
        grades = list(executor.map(lambda numerator: is_correct(rf"\frac{{{numerator}}}{{11}}", "1"), range(20)))
    assert grades == [numerator == 11 for numerator in range(20)]


def test_worker_restarts_after_timeout():
    client = MathClient(timeout_seconds=0.5)
    assert client.compare_expressions("1", "9^{9^{9^{9}}}") is Comparison.DIFFERENT
    assert client.compare_expressions(r"\dfrac{1}{2}", r"\frac{1}{2}") is Comparison.EQUAL
    client.stop_worker()


def test_reply_is_not_evaluated_as_python(tmp_path):
    marker_path = tmp_path / "marker"
    expression = f"open({str(marker_path)!r}, 'w')"
    assert math_client.compare_expressions("1", expression) is Comparison.DIFFERENT
    assert not marker_path.exists()


def test_text_answers_do_not_use_the_worker(monkeypatch):
    monkeypatch.setattr(math_client, "_client", None)
    for alias in ["1914-1918", "9/11", "B-52", "AC/DC", "C++", "$2.5 million", "3:37", "Jay-Z", "x-ray", "24"]:
        assert is_correct(f"It is {alias}.", alias)
        assert not is_correct("It is 17.", alias)
    assert is_correct(r"\boxed{24}", "24")
