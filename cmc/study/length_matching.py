"""Choose pairs whose mean scores do not follow the answers' lengths.

Some components respond to how many tokens an answer has, and a bucket over-represents one sign of the length
difference. A pair of equal length has no such effect, and it cancels between differences of +d and -d.
"""

from collections import defaultdict
from collections.abc import Sequence

from cmc.engine.task import Example


def select_length_matched(examples: Sequence[Example], max_count: int | None) -> list[Example]:
    """Return up to `max_count` examples: equal lengths first, then matches of differences +d and -d, by ascending d.

    Matches alternate their order, so that every second example is balanced too, as `halves_of` needs.
    """
    by_difference = defaultdict(list)
    for example in examples:
        by_difference[len(example.pair.corrupt) - len(example.pair.clean)].append(example)

    matches: list[tuple[Example, Example]] = []
    for difference in sorted(difference for difference in by_difference if difference > 0):
        matches += zip(by_difference[difference], by_difference[-difference], strict=False)

    selected = by_difference[0][:max_count]
    if max_count is not None:
        matches = matches[: (max_count - len(selected)) // 2]
    for index, (longer, shorter) in enumerate(matches):
        selected += [shorter, longer] if index % 2 else [longer, shorter]
    return selected
