"""What `validate` prints."""

from cmc.commands.text import paragraph, table, with_interval
from cmc.engine.validation import Point
from cmc.report import findings_circuit
from cmc.report.blocks import Finding
from cmc.results.run import Run
from cmc.results.validation import Check, Retraining, Validation
from cmc.study.control import has_control

_SHARES = {
    "faithfulness": "faithfulness",
    "r": "r",
    "opposite": "other bucket",
    "completeness_of_gap": "completeness (gap)",
    "completeness": "(clean)",
}


def validation(run: Run, result: Validation) -> str:
    parts = []
    for name, found in result.checks.items():
        parts += [_curve(name.capitalize(), found, result), _effects(run, name.capitalize(), found, result)]
    if result.retraining:
        parts.append(_retraining(result, result.retraining))
    parts += map(_finding, findings_circuit.circuits(run, result))
    if control := result.control:
        parts.append(_finding(findings_circuit.control(run, control)))
    elif has_control(run.settings):
        parts.append(paragraph(findings_circuit.no_control(run), ""))
    return "\n\n".join([*parts, "Brackets hold 95% bootstrap intervals over distinct pairs."])


def _finding(finding: Finding) -> str:
    return "\n".join([finding.headline, *map(paragraph, [finding.detail, *finding.caveats])])


def _curve(name: str, found: Check, result: Validation) -> str:
    shares = {share: heading for share, heading in _SHARES.items() if share != "opposite" or found.opposite_pairs}

    def random(row: int, share: str) -> str:
        return with_interval(found.random_share(row, share), None, ".2f")

    rows = [
        [
            f"{point.k:,}" + (f" ({point.given})" if point.given else ""),
            f"{point.connected:,}",
            *(_share(point, share) for share in shares),
            f"{random(row, 'faithfulness')} / {random(row, 'completeness_of_gap')}",
        ]
        for row, point in enumerate(found.curve)
    ]
    lines = [
        f"{name} pairs: {found.pairs}, mean metric {found.clean:.4g} clean and {found.corrupt:.4g} {result.baseline}"
        + f"; r is on these and {found.opposite_pairs} of the other bucket" * bool(found.opposite_pairs),
        table([result.unit, "on a path", *shares.values(), "random: faith. / compl."], rows),
    ]
    if found.mib:
        lines.append("  " + ", ".join(f"{k.upper()} {with_interval(v, None, '.3f')}" for k, v in found.mib.items()))
    return "\n".join(lines)


def _share(point: Point, share: str) -> str:
    return with_interval(getattr(point, share), point.intervals.get(share), ".2f")


def _retraining(result: Validation, again: Retraining) -> str:
    rows = [
        [
            f"{both[0].k:,}",
            f"{overlap:.0%}",
            *(_share(point, share) for point in both for share in ("faithfulness", "r")),
        ]
        for overlap, *both in zip(again.overlaps, again.reseeded, again.shuffled, strict=True)
    ]
    headings = ["edges", "other seed: same edges", "faithfulness", "r", "shuffled targets: faithfulness", "r"]
    return f"{result.quoted[0].capitalize()} pairs: the ranking, learned again\n{table(headings, rows)}"


def _effects(run: Run, name: str, found: Check, result: Validation) -> str:
    has_all_positions = found.has_all_positions_effects
    headings = ["component", "score", "acts on", "effect", "jointly with those above"]
    headings.append("alone, at all positions" if has_all_positions else "sum of singles")
    rows = []
    for single, joint in zip(found.components, found.joint, strict=False):
        site = run.attribution.locate_component(single.name) if run.attribution else None
        row = [
            f"{single.name} (relay)" if single.relay and has_all_positions else single.name,
            f"{single.score:+.4f}",
            f"{site.get_label(run.settings)} ({site.fraction:.0%})" if site else "",
            with_interval(single.effect, single.interval, "+.4f"),
            with_interval(joint.effect, joint.interval, "+.4f"),
        ]
        if has_all_positions:
            row.append(with_interval(single.all_positions_effect, single.all_positions_interval, "+.4f"))
        else:
            row.append(f"{joint.sum_of_singles:+.4f}")
        rows.append(row)
    largest = sorted(found.components, key=lambda single: -abs(single.effect))[:10]
    return "\n".join(
        [
            f"{name} pairs: the change when a component's output at {result.ablated_at} is {result.stand_in}",
            table(headings, rows),
            "  Largest effects: " + ", ".join(f"{single.name} {single.effect:+.4f}" for single in largest),
        ]
    )
