"""What a circuit's top components read and write: `explanation.json`."""

from dataclasses import dataclass, field

from cmc.arguments import validate_arguments
from cmc.engine.intervals import Estimate, Interval
from cmc.results.frames import Tabular
from cmc.results.kept import KeptResult
from cmc.results.serial import OMIT_NONE, Json


@dataclass(frozen=True)
class Attended:
    """The mean attention to a role or a position."""

    to: str
    clean: Estimate
    corrupt: Estimate


@dataclass(frozen=True)
class Source:
    name: str
    score: float


@dataclass(frozen=True)
class Input:
    """A head's q, k or v, or an MLP's only input."""

    name: str
    score: float  # the sum over its edges
    sources: list[Source]  # the strongest


@dataclass(frozen=True)
class Neuron:
    index: int
    score: float


@dataclass(frozen=True)
class TopNeurons:
    """The fewest neurons whose scores sum to half of their MLP's."""

    count: int
    score: float
    by_magnitude: int  # how many it takes to reach half of the sum of all the neurons' magnitudes
    effect: Estimate  # of patching them together, at every position
    pairs: int  # that they were patched on


@dataclass(frozen=True)
class Extreme:
    pair: int  # its index among the discovery pairs
    score: float
    text: str  # shortened, with what differs as [clean -> corrupt]


@dataclass(frozen=True, kw_only=True)
class Component:
    name: str
    score: float  # of its outgoing edges
    interval: Interval | None
    direct: float  # of its edge to `logits`
    promotes: list[str]  # by its clean-less-corrupt output at the last token
    suppresses: list[str]
    agreement: float  # the share of that output's square that its mean has: 1 if it is the same on every pair
    by_example: bool  # whether the tokens are the example pairs' own, because the mean says little
    correct: Estimate | None  # what the output adds to the logit of each pair's own answer, if pairs have one
    incorrect: Estimate | None
    inputs: list[Input]
    highest: list[Extreme]
    lowest: list[Extreme]
    query: str | None = field(default=None, metadata=OMIT_NONE)  # the role at which a head most often scores most
    query_share: float | None = field(default=None, metadata=OMIT_NONE)  # of the pairs on which it does
    attends: list[Attended] | None = field(default=None, metadata=OMIT_NONE)  # from there, by role and ranked
    attends_by_position: list[Attended] | None = field(default=None, metadata=OMIT_NONE)
    top_neurons: TopNeurons | None = field(default=None, metadata=OMIT_NONE)
    neurons: list[Neuron] | None = field(default=None, metadata=OMIT_NONE)  # all of an MLP's, by magnitude

    @property
    def direct_share(self) -> float | None:
        return self.direct / self.score if self.score else None


@dataclass(frozen=True)
class Layer:
    """The metric of the residual stream that enters a layer. The last is the model's own."""

    layer: int
    clean: Estimate
    corrupt: Estimate
    gap: Estimate


@dataclass(frozen=True)
class OnExample:
    """One component on one example pair."""

    scores: list[float]  # at each of the last slots
    promotes: list[str]
    suppresses: list[str]
    query: int | None  # a head's slot, as in `Component.query`
    attention: dict[int, list[dict[int, int]]]  # from a slot, on each side, the percent on each slot that has some


@dataclass(frozen=True)
class ExamplePair:
    pair: int
    text: str
    tokens: list[list[str | None]]  # by slot, clean and then corrupt. The shorter side has None in its spare slots.
    roles: list[str]
    clean: float  # the metric
    corrupt: float
    components: dict[str, OnExample]


@dataclass(frozen=True, kw_only=True, repr=False)
class Explanation(KeptResult, Tabular):
    pairs: int
    unequal: int  # of the pairs, whose prompts differ in length
    metric: str
    components: list[Component]  # by rank
    layers: list[Layer]
    examples: list[ExamplePair]

    @validate_arguments
    def __getitem__(self, name: str) -> Component:
        return {each.name: each for each in self.components}[name]

    def _rows(self) -> list[Json]:
        return [
            {"name": each.name, "score": each.score, "direct": each.direct, "query": each.query}
            | {"attends": each.attends[0].to if each.attends else None}
            | {"promotes": each.promotes, "suppresses": each.suppresses}
            for each in self.components
        ]

    def __repr__(self) -> str:
        return f"<Explanation of {len(self.components)} components on {self.pairs:,} pairs>"
