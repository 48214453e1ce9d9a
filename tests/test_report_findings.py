"""The findings follow from the numbers, and the drawing keeps what a reader needs."""

import re
from dataclasses import asdict, replace

import numpy as np
import pytest
import torch
from scipy.stats import hypergeom

from cmc.engine.graph import Graph
from cmc.engine.intervals import Estimate
from cmc.engine.validation import Ends, top_circuits
from cmc.report.answers import confidence
from cmc.report.blocks import Table
from cmc.report.circuit import Edge, core
from cmc.report.findings import findings
from cmc.report.findings_checks import IOI_HEADS, compare_with_wang
from cmc.report.style import label
from cmc.results.attribution import AttributionResult
from cmc.results.attribution_summary import AttributionSummary
from cmc.results.calibration import Calibration
from cmc.results.records import Records
from cmc.results.run import Run
from cmc.results.serial import parse
from cmc.results.validation import Validation
from cmc.study.calibration_metrics import calibration_metrics
from cmc.study.records import Record
from cmc.study.settings import Settings
from cmc.study.truncation import describe_truncation

EMPTY = Run("run", "runs/run", Settings(), [])
CORRECT = np.arange(400) % 5 == 0


def said(**parts):
    """A validation or a calibration is given as its file's content."""
    parts["records"] = Records(parts.get("records", []))
    for name, kind in (("validation", Validation), ("calibration", Calibration)):
        parts[name] = parse(kind, parts[name]) if name in parts else None
    return " ".join(" ".join([f.headline, f.detail, *f.caveats]) for f in findings([replace(EMPTY, **parts)], []))


def scored(bias=None, pairs=40, check=True):
    graph, positions = Graph(20, 4), torch.zeros(100, 3)
    positions[[9, 1, 14]] = torch.tensor([[3.0, 0, -1], [0, 0, -1], [2, -1.93, 0.93]])
    components = {"m1": (2.0, (1, 3)), "a0.h1": (-1.0, (-2, -0.5)), "m2": (1.0, (0.5, 2)), "m3": (-0.5, (-2, 1))}
    summary = {
        "pairs": 40,
        "distinct": pairs,
        "clean": 2.0,
        "corrupt": 0.0,
        "steps": 5,
        "convergence": {"bias": bias, "from_input": 2, "gaps": [], "shortfalls": []} if check else None,
        "components": [
            {"name": name, "score": s, "interval": i, "outgoing": s, "incident": s}
            for name, (s, i) in components.items()
        ],
        "stability": {"kept": 2.5, "least": 2, "shares": {"m1": 1, "a0.h1": 0.95, "m2": 0.55}},
    }
    summary |= {"metric": "tsld", "method": "eap-ig", "rule": "midpoint", "ranked_by": "outgoing", "top_edges": []}
    summary |= {"seconds": 0, "layers": 20, "heads": 4, "edges": graph.edges}
    scores, unread = graph.mask.float(), [torch.zeros(40)] * 11
    more = {"learned": 100, "settings": Settings(), "summary": parse(AttributionSummary, summary), "estimates": scores}
    return {"attribution": AttributionResult(graph, scores, positions, *unread, **more)}


def checked(*faithfulness, removed=0.9, chance=0.0, noise=0.01, pairs=40):
    graph, one, jitter = Graph(20, 4), torch.ones(pairs), noise * (-1) ** torch.arange(pairs)
    ends, circuits = Ends(one, 0 * one, range(pairs)), top_circuits(graph, graph.mask.float(), [10, 100, 1000])

    def curve(shares, removed):
        points = (
            ends.point(graph, c, f + jitter, 1 - removed + jitter) for c, f in zip(circuits, shares, strict=False)
        )
        return [asdict(point) | {"given": None} for point in points]

    return {
        "pairs": pairs,
        "distinct": pairs,
        "clean": 1.0,
        "corrupt": 0.0,
        "notes": [],
        "positions": "last",
        **dict.fromkeys(("mib", "held_out", "control")),
        "curve": curve(faithfulness, removed),
        "random_curves": [] if chance is None else [curve([0, 0, 0], chance)],
        "components": [{"name": "m1", "score": 2, "effect": -0.5, "interval": (-0.6, -0.4), "relay": False}],
        "joint": [{"top": 1, "effect": -0.5, "interval": None, "sum_of_singles": -0.5}],
    }


def calibrated(steered, protocol="split"):
    confidences = {"baseline": np.full(400, 90.0), "constant": np.full(400, 20.0)}
    confidences |= dict.fromkeys(("mean_ablation", "steering", "adaptive_steering"), steered)
    methods = [
        {"name": name, "readout": readout, **asdict(calibration_metrics(values, CORRECT, 0.2))}
        for name, values in confidences.items()
        for readout in ("stated", "expected")
    ]
    counts = {"questions": {"test": 400}, "accuracy": {"test": 0.2}, "distinct": {"right": 80, "wrong": 320}}
    counts |= {"grader": "word", "components": [], "adaptive": {"components": [], "alphas": [], "expected": []}}
    return {"protocol": protocol, **counts, "alpha": {"stated": 1, "expected": 1}, "methods": methods}


def answered(stated, correct, dtsld=None, after=None):
    text = {"question": "q", "relation": "", "source": "", "generation": "", "answer": "", "confidence_text": ""}
    numbers = {"confidence": stated, "expected": 50, "digit_mass": 1, "tsld": 0, "corrupt_confidence": after}
    return Record(**text, **numbers, choices=[], gold=["a"], split="fit", log_probs=[], correct=correct, dtsld=dtsld)


def many(*records):
    return [replace(record, question=f"{n} {m}") for n in range(40) for m, record in enumerate(records)]


def test_a_run_without_questions_names_the_source_of_its_pairs():
    for settings, source in ((Settings(task="ioi"), "built-in task ioi"), (Settings(pairs="/data/a.csv"), "a.csv")):
        (note,) = confidence(replace(EMPTY, settings=settings))
        assert source in note.text


def test_the_verdict_on_the_records():
    records = [answered(90, True), answered(80, False, -2, 20), answered(70, False, 1, 100), answered(None, False, 0)]
    text = said(records=many(*records))
    assert "is overconfident" in text and "It answers 25.0% [" in text and "stated confidence is 80.0" in text
    assert "40 of 160 stated confidences are unreadable" in text and "does not clearly lower TSLD more" in text
    assert "for 40 of 120" in text and "r = 1.00" in text and "rises at least as often" in text
    assert "raises TSLD more often than it lowers" in said(records=many(*records, *records[2:] * 2))
    assert "is underconfident" in said(records=many(answered(10, True)))
    assert "matches its accuracy" in said(records=many(answered(99, True), answered(0, False)))
    assert "It is not clear whether" in said(records=many(answered(50, True), answered(50, False)))
    repeated = said(records=records * 40)
    assert "too few answers to say" in repeated and "too few wrong answers" in repeated


def test_answers_that_name_no_option_are_counted():
    wrong = replace(answered(90, False), choices=["Neon", "Zinc"], gold=["A"])
    assert "1 of 2 answers are unread" in said(records=[replace(wrong, answer=text) for text in ("B", "Who knows")])


def test_the_accuracy_finding_counts_truncated_answers():
    records = [replace(answered(90, False), truncated=index < 3) for index in range(7)]
    (finding,) = findings([replace(EMPTY, records=Records(records))], [])
    assert describe_truncation(3, EMPTY.settings) in finding.caveats


def test_doubts_about_the_scores():
    sound = said(**scored())
    assert "push it down on the clean prompt: a0.h1." in sound and "mostly before the last token: m1." in sound
    assert "2.5 of the top 3 stay" in sound and "stay in 90%: m1, a0.h1." in sound and "m3 cannot be told from" in sound
    assert "converge" not in sound and "With only" not in sound and "any change of the answer" in sound
    assert "misses the clean-corrupt gap by 30%" in said(**scored(0.3))
    assert "no convergence check" in said(**scored(check=False))
    assert "With only 4 distinct pairs" in said(**scored(pairs=4))
    assert "recalls the answer" in said(**scored(), settings=Settings(task="retrieval"))


@pytest.mark.parametrize(
    ("curve", "more", "verdict", "reason"),
    [
        ((0.5, 0.9, 1.0), {}, "are sufficient, and are necessary", "the pairs that it was found on"),
        ((0.6, 1.07, -0.32), {}, "not shown to be sufficient", "falls from 107% at 100 edges to -32% at 1,000 edges"),
        ((1.9, 1.0, 1.0), {}, "not shown to be sufficient", "restore 190% at another size"),
        ((1.0, 0.3, 1.0), {}, "not shown to be sufficient", "next smaller circuit restores 100%"),
        ((0.5, 1.0), {}, "not shown to be sufficient", "No larger size"),
        ((0.5, 0.9, 1.0), {"noise": 0.6}, "not shown to be sufficient", "could lie outside"),
        ((0.5, 0.9, 1.0), {"removed": 1.0, "chance": 0.58}, "and are necessary", "take away 58%, so only the excess"),
        ((0.5, 0.9, 1.0), {"removed": 1.0, "chance": 0.85}, "not shown to be necessary", "take away 85%, and"),
        ((0.5, 0.9, 1.0), {"removed": 0.5, "chance": 0.39}, "not shown to be necessary", "take away 39%, and"),
        ((0.5, 0.9, 1.0), {"chance": -0.39}, "and are necessary", "negative percentage"),
        ((0.5, 1.1, 1.0), {}, "are sufficient", "Over 100%"),
        ((0.5, 0.9, 1.0), {"chance": None}, "not shown to be necessary", "no random circuit"),
        ((0.5, 0.9, 1.0), {"pairs": 8}, "too few pairs to judge the top 100 edges", "restore 90%"),
        ((0.1, 0.3, 1.0), {"removed": 0.5}, "are not sufficient, and are at least partly necessary", ""),
        ((0.1, 1.8, 1.0), {"removed": 0.1}, "overshoot alone, and are not necessary", ""),
    ],
)
def test_the_verdict_on_a_curve(curve, more, verdict, reason):
    text = said(**scored(), validation=checked(*curve, **more))
    assert verdict in text and reason in text


def test_a_greedy_curve_is_named_and_held_to_its_other_sizes():
    text = said(**scored(), validation=checked(1.9, 1.0, 1.0) | {"options": {"greedy": True}})
    assert "The greedily chosen 100 edges are not shown to be sufficient" in text and "190% at another size" in text


def test_a_verdict_at_another_size_names_the_runs_size():
    assert "100 edges" in said(**scored(), validation=checked(0.5))  # only 10 edges were validated


@pytest.mark.parametrize("head_count", [13, 26, 60, 144])
def test_the_comparison_with_wang_et_al_is_informative_at_any_size(head_count):
    published_heads = [f"a{head.replace('.', '.h')}" for heads in IOI_HEADS.values() for head in heads.split()]
    other_heads = [name for name in Graph(12, 12).components if name[0] == "a" and name not in published_heads]

    def read_headline_numbers(ranked_heads):
        headline = compare_with_wang(ranked_heads[:head_count]).headline
        return [float(number) for number in re.findall(r"\d+(?:\.\d+)?", headline)]

    compared_count = min(head_count, 26)
    chance = round(hypergeom(144, 26, compared_count).mean(), 1)
    assert read_headline_numbers(published_heads + other_heads) == [26, compared_count, compared_count, chance]
    assert read_headline_numbers(other_heads + published_heads) == [26, 0, compared_count, chance]


def test_the_verdict_is_on_held_out_pairs():
    text = said(**scored(), validation=checked(0.5, 1.0) | {"held_out": checked(0.2, 0.4)})
    assert "not sufficient" in text and "restore 40%" in text and "discovery pairs the faithfulness is 100%" in text


def test_the_largest_effect_must_stand_out():
    check, rival = checked(0.5), {"name": "m2", "score": 1, "effect": 0.3, "interval": (0.1, 0.45), "relay": False}
    assert "m1 has the largest exact effect" in said(**scored(), validation=check)
    text = said(**scored(), validation=check | {"components": [*check["components"], rival]})
    assert "one of the largest" in text and "overlaps those of m2" in text
    assert "to name the largest effect" in said(**scored(), validation=checked(0.5, pairs=8))


@pytest.mark.parametrize(
    ("across", "specific", "pairs", "verdict"),
    [
        ([0.55, 0.5], (0.6, 0.9), 40, "mostly not specific"),
        ([0.2, 0.25], (0.6, 0.9), 40, "is mostly specific"),
        ([0.4, 0.25], (0.1, 0.9), 40, "partly specific"),
        ([0.2, 0.25], (-0.1, 0.9), 40, "not shown to be specific"),
        ([0.55, 0.5], (-1.0, -0.4), 40, "specific to the truth is none: it comes to -70% [-100%, -40%]"),
        ([0.55, 0.25], (0.6, 0.9), 40, "not shown to be specific"),
        ([0.2, 0.25], (0.6, 0.9), 8, "too few pairs to tell"),
    ],
)
def test_the_verdict_on_the_control(across, specific, pairs, verdict):
    changes = dict.fromkeys(("truth", "distractor", "difference", "r"), (0.1, None)) | {"r_length": (0.55, (0.4, 0.7))}
    changes |= {"answers": 200, "specific": (sum(specific) / 2, specific)}
    edges = {"same_records": 0.75, "halves": 0.6, "across": across, "specific": 0.1}
    text = said(
        **scored(),
        validation=checked(0.5)
        | {"control": {"dtsld": changes, "pairs": pairs, "k": 100, "edges": edges, "components": edges}},
    )
    assert verdict in text and "finds 75% of the top 100" in text and "length at r = 0.55 [0.40, 0.70]" in text


def test_a_low_ece_needs_skill():
    empty = said(calibration=calibrated(np.full(400, 20.0)))
    assert "gives ECE 0.000 [0.000, " in empty and "low ECE of steering may be empty" in empty
    assert "does not clearly beat a constant" in empty and "no split" not in empty
    rare = calibrated(np.full(400, 11.0))
    assert "low ECE of steering is empty: it does worse" in said(calibration=rare)
    skilled = said(calibration=calibrated(np.where(CORRECT, 95.0, 5.0), "paper"))
    assert "Brier skill 0.98" in skilled and "beats a constant" in skilled
    assert "empty" not in skilled and "no split" in skilled
    assert "does not clearly lower the ECE" in said(calibration=calibrated(np.full(400, 90.0)))
    assert "cannot be judged" in said(calibration=calibrated(np.full(400, np.nan)))
    lucky = np.where(np.arange(400) < 50, np.where(CORRECT, 95.0, 5.0), np.nan)
    assert "cannot be judged" in said(calibration=calibrated(lucky))
    few = calibrated(np.where(CORRECT, 95.0, 5.0)) | {"distinct": {"right": 7, "wrong": 300}}
    assert "7 right and 300 wrong answers are too few" in said(calibration=few)


def test_the_drawing_merges_ports_and_keeps_a_weak_way_out():
    strong = [Edge(f"m{a}", f"m{b}", "", 1.0 + a) for b in range(12) for a in range(b)]
    ports = [Edge("m0", "a12.h0", "q", 0.25), Edge("m0", "a12.h0", "v", -0.75), Edge("a12.h0", "logits", "", 0.01)]
    drawn = core(strong + ports)
    assert len(drawn) == 34 and drawn[-2:] == [Edge("m0", "a12.h0", "v", -0.5), ports[2]]


def test_formulas_are_disarmed_and_numbers_are_not():
    rows = [[text, Estimate(-0.5, (-1, 0))] for text in ("=1+1", " @x", "\tx", "a-b")] + [["", Estimate(None, None)]]
    lines = Table("", "", "", {"+name": "", "x": ".1f"}, rows).csv().splitlines()
    assert lines == [
        "\ufeff'+name,x,x low,x high",
        *(f"{t},-0.5,-1,0" for t in ("'=1+1", "' @x", "'\tx", "a-b")),
        ",,,",
    ]


def test_labels_show_what_the_font_cannot():
    assert label("é\n東", 20) == "é\\n\\u6771" and label("abcdef", 4) == "abc…"


def with_point(validation, **changes):
    """The run's own circuit, with some figures and narrow intervals around them."""
    point = validation["curve"][1]
    intervals = point["intervals"] | {name: (value - 0.05, value + 0.05) for name, value in changes.items()}
    return point | changes | {"intervals": intervals}


@pytest.mark.parametrize(
    ("changes", "verdict", "reason"),
    [
        ({"opposite": 0.95, "r": 0.9}, "are sufficient", "of the other bucket they restore 95%"),
        ({"opposite": -0.9, "r": 0.6}, "not shown to be sufficient", "so part of it is a constant"),
        ({"opposite": 2.0, "r": 0.8}, "not shown to be sufficient", "they restore 200%, so"),
        ({"opposite": 0.95, "r": 0.2}, "not shown to be sufficient", "only at r = 0.20"),
    ],
)
def test_a_circuit_that_adds_a_constant_is_not_called_sufficient(changes, verdict, reason):
    validation = checked(0.5, 0.9, 1.0)
    validation["curve"][1] = with_point(validation, **changes)
    text = said(**scored(), validation=validation)
    assert verdict in text and reason in text and ("--method mask" in text) == ("not" in verdict)


@pytest.mark.parametrize(
    ("faithfulness", "r", "beaten"), [(0.9, 0.3, True), (0.2, 0.8, True), (0.92, 0.78, False), (0.5, 0.99, False)]
)
def test_the_verdict_on_shuffled_targets(faithfulness, r, beaten):
    validation = checked(0.5, 0.9, 1.0)
    validation["curve"][1] = with_point(validation, r=0.8)
    shuffled = [with_point(validation, faithfulness=faithfulness, r=r)] * 3
    validation["retraining"] = {"reseeded": validation["curve"], "overlaps": [1, 0.6, 1], "shuffled": shuffled}
    text = said(**scored(), validation=validation)
    assert ("does not reach the same result" in text) == beaten != ("not shown to beat" in text)
    assert "60% of them are the same edges" in text
