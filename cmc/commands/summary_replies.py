"""What `ask` prints."""

from cmc.commands.text import paragraph, table
from cmc.pipeline.asking import Answered
from cmc.study.abstention import CONFIDENCE, Promise
from cmc.study.asking import Reply
from cmc.study.familiarity import FLAGGED
from cmc.study.questions import LETTERS

_SHIFTED = 0.2  # if more of a file's questions are flagged, the rest are in doubt too
_SKILL_NOTES = {  # by `Reply.beats_base_rate`
    False: "The probability is no better than the base rate (the run's overall accuracy): the run's test split does "
    "not show that it tells right answers from wrong ones.",
    None: "Whether the probability is better than the base rate (the run's overall accuracy) is unknown. That takes "
    "enough test questions that the model itself answered, in the calibration.json beside the intervention.",
}


def reply(found: Reply, promise: Promise | None) -> str:
    rows = [
        [name, "unreadable" if confidence.stated is None else confidence.stated, f"{confidence.expected:.1f}"]
        for name, confidence in (("raw", found.raw), ("recalibrated", found.recalibrated))
        if confidence
    ]
    lines = [f"Answer: {found.answer}"]
    if found.shown_choices:
        lines += [f"  {LETTERS[index]}. {text}" for index, text in enumerate(found.shown_choices)]
        lines.append("It names no single option." if found.chosen_text is None else f"Chosen: {found.chosen_text}")
    lines.append(f"Probability that it is right: {found.probability:.2f}")
    if not found.beats_base_rate:
        lines.append(paragraph(_SKILL_NOTES[found.beats_base_rate], ""))
    if found.truncated:
        lines.append("The answer was truncated at the run's --max-answer-tokens, so that probability does not apply.")
    if found.unfamiliar:
        lines.append("This question or its answer is unlike the fitted ones, so that probability may be far off.")
    if promise:
        lines.append(paragraph(f"{'Abstain' if found.abstain else 'Do not abstain'}. {_guarantee(promise)}", ""))
    return "\n".join([*lines, table(["confidence", "stated", "expected"], rows)])


def answered(result: Answered) -> str:
    lines = [f"Wrote {result.path}: {result.questions:,} replies, {result.multiple_choice:,} of them multiple-choice."]
    if not result.beats_base_rate:
        lines.append(_SKILL_NOTES[result.beats_base_rate])
    if result.truncated:
        lines.append(
            f"{result.truncated:,} are marked truncated: they reached the run's --max-answer-tokens, so their "
            "probabilities do not apply."
        )
    if result.unfamiliar:
        shifted = result.unfamiliar > max(5, _SHIFTED * result.questions)
        lines.append(
            f"{result.unfamiliar:,} are marked unfamiliar: unlike the fitted questions, where about {FLAGGED:.0%} are."
            + " With so many, trust neither the probabilities nor a guarantee for any. Make a run of such questions."
            * shifted
        )
    if result.promise:
        lines.append(f"{result.abstained:,} are marked abstain. {_guarantee(result.promise)}")
    return "\n".join(paragraph(line, "") for line in lines)


def _guarantee(promise: Promise) -> str:
    return (
        f"Of familiar questions' answers with a probability of at least {promise.threshold:g}, at most "
        f"{promise.max_error:.1%} are wrong, with {CONFIDENCE:.0%} confidence. That holds in the long run, by the "
        "run's grader, for distinct questions that are drawn as the run's were."
    )
