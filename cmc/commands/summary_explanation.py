"""What `explain` prints."""

from cmc.commands.text import paragraph, with_interval
from cmc.report.findings_circuit import control, lacks_control, no_control
from cmc.report.findings_explanation import describe, parting
from cmc.results.explanation import Explanation
from cmc.results.run import Run


def explanation(run: Run, result: Explanation, most: int | None) -> str:
    """With `most`, only so many of the components."""
    lines = [
        f"What the top components read and write, on {result.pairs:,} discovery pairs [95% intervals]",
        paragraph(
            "Scores are of outgoing edges. Outputs are clean less corrupt, at the last token. "
            + parting(result, run.metric)
        ),
    ]
    if lacks_control(run):
        lines.append(paragraph(no_control(run)))
    elif run.validation and run.validation.control:
        lines.append(paragraph(control(run, run.validation.control).headline))
    for component in result.components[:most]:
        lines += ["", f"{component.name}  {with_interval(component.score, component.interval, '+#.3g')}"]
        for heading, text in describe(component, result).items():
            lines.append(f"  {heading:<9}{paragraph(text, ' ' * 11).lstrip()}")
    return "\n".join([*lines, ""])
