"""Everything that decides a run's results."""

import hashlib
import json
import math
from dataclasses import asdict, dataclass, fields, replace
from numbers import Real
from typing import Any, Literal

from cmc.engine.methods import METHODS, Method, Rule, Steps, first_pass
from cmc.errors import InputError
from cmc.study.grading import GRADERS

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
CUSTOM_METRIC = "custom"  # a Python function, which a run folder cannot hold
BUILT_IN = {"ioi": "logit-diff", "greater-than": "prob-diff"}  # the tasks that bring their pairs, and their metrics
ANSWERED = ("logit-diff", "prob-diff", "log-prob")  # the metrics that need each pair's answers
# The values that each setting or option may take, its default first.
CHOICES: dict[str, list[Any]] = {
    "dtype": ["auto", "float32", "bfloat16", "float16"],
    "protocol": ["split", "paper"],
    "grader": list(GRADERS),
    "inject": ["truth", "alias", "wrong", "distractor"],
    "bucket": [1, 2, 3],
    "lengths": ["matched", "any"],
    "task": ["confidence", "retrieval", *BUILT_IN],
    "metric": ["tsld", *ANSWERED, "kl"],
    "method": [*METHODS, "mask"],
    "rule": ["midpoint", "left"],
    "positions": ["all", "last"],
    "ablation": ["corrupt", "mean", "zero"],
    "level": ["edge", "node"],
    "components": ["score", "effect", "random"],
}
LEAST = {"limit": 1, "max_pairs": 1, "edges": 1, "steps": 1, "tau": 0, "random_circuits": 0, "sweep_size": 5, "k": 1}
LEAST |= {"top": 0, "max_answer_tokens": 1}
EXPLAINED = 20  # top components
_OPTIONAL = {"columns", "metric", "edges", "split_seed", "bos", "hold_out"}
_OPTIONAL |= {"split_version", "max_answer_tokens", "lengths"}
# The settings that apply to a dataset's questions, and not to a file of pairs or a built-in task.
DATASET_SETTINGS = {"dataset", "grader", "prompts", "max_answer_tokens", "inject"}
DATASET_SETTINGS |= {"tau", "bucket", "max_pairs", "lengths"}
ANSWER_TOKENS = 24  # the default of `max_answer_tokens`
SPLIT_VERSION = 2  # of a new run


def digest(value: object) -> str:
    """A stable name for anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def check_options(**options: Any) -> None:
    """Refuse a value that is not among its option's `CHOICES`, or is below its `LEAST`. None is one left out."""
    for name, value in options.items():
        if value is None or (name, value) == ("steps", "auto"):
            continue
        if name in CHOICES and value not in CHOICES[name]:
            raise InputError(f"Unknown {name} {value!r}. Use one of {', '.join(map(str, CHOICES[name]))}.")
        if name in LEAST and not (isinstance(value, Real) and LEAST[name] <= float(value) < math.inf):
            raise InputError(f"{name} must be a number that is at least {LEAST[name]}, not {value!r}.")
        if name == "hold_out" and not (isinstance(value, Real) and 0 <= float(value) < 1):
            raise InputError(f"The share to hold out must be at least 0 and under 1, as in 0.25, not {value!r}.")


def scoring_method(name: str) -> Method:
    """The method that scores the edges. For a learned mask, it is the one that the mask starts from."""
    check_options(method=name)
    return METHODS[first_pass(name)]


@dataclass(frozen=True)
class ElicitSettings:
    model: str = DEFAULT_MODEL
    dtype: str = "auto"
    dataset: str | None = None  # None is the bundled questions
    pairs: str | None = None  # a file of the user's own pairs, in place of a dataset
    columns: tuple[str, ...] | None = None  # each is role=name
    limit: int | None = None
    seed: int = 0
    split_seed: int | None = None  # None is the default split
    bos: bool | None = None  # True if plain prompts are given a BOS
    grader: str = "word"
    prompts: dict[str, str] | None = None
    high: tuple[int, ...] = (70, 75, 80, 85, 90, 99)
    low: tuple[int, ...] = (0, 10, 15, 20, 25, 30)
    inject: str = "truth"
    revision: str | None = None  # of the model
    data_digest: str | None = None  # of the sampled questions or pairs
    split_version: int | None = None  # None splits by `Question.legacy_key`, and `SPLIT_VERSION` by `Question.key`
    max_answer_tokens: int | None = None  # None is `ANSWER_TOKENS`

    @property
    def answer_token_limit(self) -> int:
        return self.max_answer_tokens or ANSWER_TOKENS


@dataclass(frozen=True)
class Settings(ElicitSettings):
    protocol: Literal["split", "paper"] = "split"
    task: Literal["confidence", "retrieval", "ioi", "greater-than"] = "confidence"
    tau: float | None = None  # None derives it from the records
    bucket: int = 1
    max_pairs: int | None = 128
    lengths: str | None = None  # "any" takes a bucket's pairs whatever their answers' lengths. None matches them.
    metric: str | None = None  # of `pairs` or a built-in task: a named one, or `CUSTOM_METRIC`. None is TSLD.
    hold_out: float | None = None  # the share of those pairs that is kept back for validation
    method: str = "eap-ig"
    edges: int | None = None  # of a learned mask
    steps: Steps = 5
    rule: Rule = "midpoint"

    @staticmethod
    def parse(raw: dict[str, Any]) -> "Settings":
        values: dict[str, Any] = {key: tuple(v) if isinstance(v, list) else v for key, v in raw.items()}
        return Settings(**values)

    @property
    def identity(self) -> str:
        """Without `split_version`, so that the same command finds and resumes a run of either version."""
        return digest(replace(self, split_version=None).stored)

    @property
    def stored(self) -> dict[str, Any]:
        """Settings that format 1 began without are left out while unset, so every run keeps its identity."""
        return {k: v for k, v in asdict(self).items() if v is not None or k not in _OPTIONAL}

    @property
    def has_questions(self) -> bool:
        """Whether its pairs come from a dataset's answers. Otherwise they are a file's, or a built-in task's."""
        return not self.pairs and self.task not in BUILT_IN

    @property
    def has_given_answers(self) -> bool:
        """Whether its dataset brought the answers, so that the model wrote none."""
        return any(column.startswith("model_answer=") for column in self.columns or ())

    @property
    def matches_lengths(self) -> bool:
        """Whether the pairs are chosen so that the answers' lengths cancel in the mean scores."""
        return self.has_questions and (self.task, self.protocol) == ("confidence", "split") and self.lengths != "any"

    @property
    def is_tsld(self) -> bool:
        """Whether the metric is the confidence study's."""
        return self.metric is None and self.task != "retrieval"

    @property
    def metric_name(self) -> str:
        return self.metric or ("logit-diff" if self.task == "retrieval" else "tsld")

    @property
    def method_label(self) -> str:
        method = scoring_method(self.method)
        return method.label + f" ({self.steps} steps, {self.rule} rule)" * method.integrates

    @property
    def unused(self) -> set[str]:
        """The settings that its method ignores."""
        return set() if scoring_method(self.method).integrates else {"steps", "rule"}

    def differences(self, other: "Settings", stage: type[ElicitSettings]) -> list[str]:
        """The names of the settings that differ, among those that `stage` (either class) depends on."""
        mine, theirs = asdict(self), asdict(other)
        # Names do not decide results: a moved folder or file is known by its revision or digest.
        same = {"dataset", "pairs", "columns"} if self.data_digest == other.data_digest else set()
        same |= {"model"} if self.revision == other.revision else set()
        same |= self.unused & other.unused
        same.add("split_version")  # it is taken from the stored run, and is never the user's choice
        return [f.name for f in fields(stage) if f.name not in same and mine[f.name] != theirs[f.name]]


PAPER_PROTOCOL: dict[str, Any] = {"rule": "left", "steps": 5, "max_pairs": None}
