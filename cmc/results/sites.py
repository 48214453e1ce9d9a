"""Where in the prompt a component acts, according to its score by position."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from torch import Tensor

from cmc.results.attribution_summary import Position
from cmc.study.settings import Settings


class Region(Enum):
    DIFFERING = auto()  # up to the last position at which any pair's prompts differ
    FOLLOWING = auto()  # the shared tokens after those, but for the last
    LAST = auto()


@dataclass(frozen=True)
class Site:
    region: Region
    fraction: float  # |the region's score| / the sum of that over the regions

    def get_label(self, settings: Settings) -> str:
        """Name the region. In a confidence study, the tokens that differ are the answer's."""
        is_confidence_study = settings.has_questions and settings.is_tsld
        labels = {
            Region.DIFFERING: "answer tokens" if is_confidence_study else "differing tokens",
            Region.FOLLOWING: "later tokens",
            Region.LAST: "last token",
        }
        return labels[self.region]


def find_site(position_scores: Tensor, positions: Sequence[Position]) -> Site | None:
    """Return the region with the largest share of `position_scores` [positions], or None if they are all zero."""
    differing_end = max((index + 1 for index, position in enumerate(positions[:-1]) if position.differs), default=0)
    magnitudes = {
        Region.DIFFERING: position_scores[:differing_end].sum().abs().item(),
        Region.FOLLOWING: position_scores[differing_end:-1].sum().abs().item(),
        Region.LAST: position_scores[-1].abs().item(),
    }
    total = sum(magnitudes.values())
    if not total:
        return None
    region = max(magnitudes, key=magnitudes.__getitem__)
    return Site(region, magnitudes[region] / total)
