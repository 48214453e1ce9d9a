"""Predict whether an answer is right, from what is known at inference time."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from cmc.engine.intervals import assign_group_indices, find_first_rows
from cmc.models.cache import Branch, Cache, common_prefix
from cmc.models.config import Config
from cmc.study.elicit import Interview
from cmc.study.questions import Question

SCALARS = ("log_prob", "first_log_prob", "least_log_prob", "mean_log_prob", "tsld")
_DEPTH = 2 / 3  # where the probe reads the residual stream
_FOLDS = 5
_PROBE_STRENGTHS = (1e-4, 1e-3, 1e-2, 1e-1)  # scikit-learn's C


@dataclass(frozen=True)
class Predictor:
    """P(right) = sigmoid(weights . signals + bias)."""

    weights: np.ndarray
    bias: float

    def __call__(self, signals: np.ndarray) -> np.ndarray:
        return np.asarray(0.5 + 0.5 * np.tanh((signals @ self.weights + self.bias) / 2))


@dataclass(frozen=True)
class Fitted:
    """`constant`, then `answer_logistic`, which needs no confidence prompt, and then `logistic`, which adds TSLD."""

    predictors: dict[str, Predictor]
    out_of_fold: dict[str, np.ndarray]  # each one's probability for every fit answer, from a fit without its question
    best: str  # by out-of-fold Brier score. TSLD nearly doubles the work, so it must gain a standard error.
    signal_auroc: dict[str, float]  # of each signal alone


def probed_layer(config: Config) -> int:
    return round(_DEPTH * config.layers)


def streams(cache: Cache, interview: Interview, answered: Sequence[tuple[Question, str]]) -> np.ndarray:
    """What the probe reads, [questions, 2 * width]: the residual stream just before each answer and just after it."""
    # The confidence prompt's last tokens are the same after any answer, be it a word or punctuation.
    after = len(common_prefix([interview.second(answered[0][0], answer)[::-1] for answer in ("x", "0", ".", ")")]))
    groups = []
    for question, answer in answered:
        prompt = interview.second(question, answer)
        # Step 1's prompt is no guide: templates move a system prompt, or drop the thoughts of an earlier turn.
        before = len(common_prefix([prompt, *(interview.second(question, digit) for digit in "01")]))
        groups += [[Branch(prompt[:before])], [Branch(prompt[: len(prompt) - after + 1])]]
    name = f"resid.{probed_layer(cache.model.config)}"
    return cache.read(groups, [name])[0][name].view(len(answered), -1).cpu().numpy()


def signals(log_probs: Sequence[Sequence[float]], tslds: Sequence[float], probed: np.ndarray) -> np.ndarray:
    """[questions, features]: `SCALARS`, then the `streams`."""
    scalars = [[sum(p), p[0], min(p), sum(p) / len(p), tsld] for p, tsld in zip(log_probs, tslds, strict=True)]
    return np.hstack([scalars, probed])


def fit_predictors(x: np.ndarray, correct: np.ndarray, keys: Sequence[Hashable]) -> Fitted:
    """Logistic scaling of the scalar signals and a linear probe.

    The scaling is fitted on the probe's out-of-fold scores, or it would trust the probe too much. With too few
    distinct questions of either label, every predictor gives the base rate. Rows with equal `keys` are one question,
    and share a fold.
    """
    from sklearn.linear_model import LogisticRegression
    from sklearn.metrics import log_loss, roc_auc_score
    from sklearn.model_selection import PredefinedSplit, StratifiedKFold, cross_val_predict

    rate, names = (correct.sum() + 0.5) / (len(correct) + 1), ("constant", "answer_logistic", "logistic")
    predictors = dict.fromkeys(names, Predictor(np.zeros(x.shape[1]), float(np.log(rate / (1 - rate)))))
    out_of_fold = dict.fromkeys(names, np.full(len(correct), rate))
    group_indices = assign_group_indices(keys)
    group_labels = correct[find_first_rows(group_indices)]
    if min(group_labels.sum(), (~group_labels).sum()) < _FOLDS:
        return Fitted(predictors, out_of_fold, names[0], {})
    mean, spread = x.mean(0), np.maximum(x.std(0), 1e-6)
    scalars, stream = np.hsplit((x - mean) / spread, [len(SCALARS)])

    group_folds = np.zeros(len(group_labels), dtype=int)
    splitter = StratifiedKFold(_FOLDS, shuffle=True, random_state=0)
    for fold_index, (_, held_out_groups) in enumerate(splitter.split(group_labels, group_labels)):
        group_folds[held_out_groups] = fold_index
    folds = PredefinedSplit(group_folds[group_indices])
    probes = [LogisticRegression(C=strength, max_iter=1000) for strength in _PROBE_STRENGTHS]
    held_out = [cross_val_predict(probe, stream, correct, cv=folds, method="decision_function") for probe in probes]
    best = int(np.argmin([log_loss(correct, 0.5 + 0.5 * np.tanh(scores / 2)) for scores in held_out]))
    probe, inputs = probes[best].fit(stream, correct), np.column_stack([scalars, held_out[best]])
    without_tsld = inputs * [name != "tsld" for name in (*SCALARS, "probe")]  # a column of zeros gets no weight
    for name, used in zip(names[1:], (without_tsld, inputs), strict=True):
        scaling = LogisticRegression(max_iter=1000).fit(used, correct)
        *own, trust = scaling.coef_[0]
        weights = np.concatenate([own, trust * probe.coef_[0]]) / spread
        predictors[name] = Predictor(
            weights, float(scaling.intercept_[0] + trust * probe.intercept_[0] - weights @ mean)
        )
        out_of_fold[name] = cross_val_predict(scaling, used, correct, cv=folds, method="predict_proba")[:, 1]

    alone = {
        name: float(roc_auc_score(correct, column)) for name, column in zip((*SCALARS, "probe"), inputs.T, strict=True)
    }
    return Fitted(predictors, out_of_fold, _best(out_of_fold, correct, group_indices), alone)


def _best(probabilities: dict[str, np.ndarray], correct: np.ndarray, group_indices: np.ndarray) -> str:
    errors = {name: (p - correct) ** 2 for name, p in probabilities.items()}
    gains = errors["answer_logistic"] - errors["logistic"]
    group_deviations = np.bincount(group_indices, gains - gains.mean())
    standard_error = np.linalg.norm(group_deviations) / len(gains)  # cluster-robust, with one cluster per question
    fitted = "logistic" if gains.mean() > standard_error else "answer_logistic"
    return min(("constant", fitted), key=lambda name: errors[name].mean())
