"""Fit the interventions on one set of records, and measure them beside the baselines on another."""

import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from cmc.engine.intervals import find_first_rows
from cmc.engine.pairs import Pair
from cmc.engine.steering import References
from cmc.engine.validation import TOP
from cmc.results.calibration import AdaptiveSteering, Calibration, MethodCalibration, Selective, SweepPoint
from cmc.results.serial import as_dict
from cmc.study import steering_jobs as jobs
from cmc.study.abstention import promises, risk_coverage
from cmc.study.baselines import BASELINES, rescale
from cmc.study.bayesian_bootstrap import BayesianBootstrap
from cmc.study.calibration_metrics import calibration_metrics
from cmc.study.dose import ALPHAS, broken
from cmc.study.elicit import Interview
from cmc.study.folds import Fold
from cmc.study.intervention import READOUTS, Intervention, fingerprint
from cmc.study.probability import Probability
from cmc.study.records import Record
from cmc.study.settings import Settings
from cmc.study.signals import fit_predictors, signals
from cmc.study.steering import SLOTS_A_SETTING, Readings
from cmc.study.work import Work

PAPER_ALPHAS = [n / 10 for n in range(11)]
_PILOT = 6  # prompts on which alpha's range and the dose curve are measured
_PREDICTED = 2048  # test questions whose signals are in memory together


def labels(records: Sequence[Record]) -> np.ndarray:
    return np.array([record.correct for record in records])


def get_question_keys(records: Sequence[Record]) -> list[str]:
    """Return the keys that group folds and resamples. They ignore the options, as the fit/test split does."""
    return [record.asked.key for record in records]


def unsteered(records: Sequence[Record], readout: str) -> np.ndarray:
    return np.array([record.confidence if readout == "stated" else record.expected for record in records], dtype=float)


def raising(scores: dict[str, float]) -> tuple[list[str], list[str]]:
    """The components that raise the confidence most, and the heads that do, which bend the output less."""
    ranked = sorted((name for name in scores if scores[name] > 0), key=lambda name: -scores[name])
    return ranked[:TOP], [name for name in ranked if name.startswith("a")][:TOP]


@dataclass(frozen=True)
class Recalibration:
    work: Work
    settings: Settings
    interview: Interview
    kept_streams: Callable[[Sequence[Record]], np.ndarray | None]  # what the probe reads, if elicitation kept it

    def fit_and_judge(
        self,
        fold: Fold,
        pairs: Sequence[Pair],
        components: Sequence[str],
        also_adaptive: Sequence[str],
        sweep_size: int,
    ) -> tuple[Intervention, Calibration]:
        """The paper's interventions edit `components`. Adaptive steering may also use `also_adaptive`."""
        settings, records = self.settings, fold[0]
        swept = _stratified(records, sweep_size, settings.seed)
        everything = self._references(pairs, list(dict.fromkeys([*components, *also_adaptive])))
        references = everything.only(components)
        pilot = jobs.prompts_of(self.interview, _stratified(swept, _PILOT, settings.seed))
        job = partial(jobs.pilot, references=everything, swept=None if settings.protocol == "paper" else components)
        ((balanced, curve, reach),) = self.work("Dose curves", job, [pilot], len)
        adaptive = References(everything.components, everything.corrupt, balanced)
        sweep = self._sweep(swept, references, reach)

        keys = get_question_keys(records)
        fitted = fit_predictors(x := self.signals(records), labels(records), keys)
        # `Familiarity.fit` cross-validates over rows, so it gets one row per question.
        predictor, probability = fitted.predictors["logistic"], Probability.of(fitted, x[find_first_rows(keys)])
        alphas = {readout: best_alpha(sweep, readout) for readout in READOUTS}
        seen = frozenset(map(fingerprint, records))
        intervention = Intervention(settings, references, alphas, adaptive, curve, predictor, probability, seen)
        judged = self.judge(intervention, [fold], records, settings.protocol)
        if judged.selective and settings.protocol != "paper" and not settings.has_given_answers:
            judged = replace(judged, selective=replace(judged.selective, guarantees=intervention.digest))
        return intervention, replace(judged, sweep=sweep, signal_auroc=fitted.signal_auroc)

    def judge(
        self, intervention: Intervention, folds: Sequence[Fold], fit: Sequence[Record], protocol: str
    ) -> Calibration:
        """Every method's calibration on the folds' test records together. `fit` is the run's own fit split."""
        parts, flags = zip(*(self.confidences(intervention, *fold) for fold in folds), strict=True)
        judged = [record for _, test in folds for record in test]
        pooled = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
        base_rate, keys = pooled["constant", "expected"] / 100, get_question_keys(judged)
        right, wrong = ({record.asked.key for record in judged if record.correct == side} for side in (True, False))
        curve, correct, unfamiliar = intervention.curve, labels(judged), np.concatenate(flags)
        p, distinct = pooled["probability", "expected"] / 100, find_first_rows(keys)
        unfamiliar_fraction = BayesianBootstrap(keys).estimate_mean(unfamiliar)
        selective = Selective(
            intervention.probability.method,
            curve=risk_coverage(p, correct, keys),
            baseline=risk_coverage(pooled["baseline", "expected"], correct, keys),
            unfamiliar=unfamiliar_fraction if intervention.probability.familiarity else None,
            thresholds=promises(p[distinct], correct[distinct], ~unfamiliar[distinct]),
        )
        return Calibration(
            protocol=protocol,
            questions={"fit": len(fit), "test": len(judged)},
            distinct={"right": len(right), "wrong": len(wrong)},
            accuracy={"fit": labels(fit).mean(), "test": correct.mean()},
            grader=self.settings.grader,
            components=list(intervention.references.components),
            alpha=intervention.alphas,
            adaptive=AdaptiveSteering(intervention.adaptive.active, curve.alphas.tolist(), curve.expected.tolist()),
            methods=[
                MethodCalibration(*key, **as_dict(calibration_metrics(values, correct, base_rate, keys)))
                for key, values in pooled.items()
            ],
            selective=selective,
        )

    def confidences(
        self, intervention: Intervention, fit: Sequence[Record], test: Sequence[Record]
    ) -> tuple[dict[tuple[str, str], np.ndarray], np.ndarray]:
        """Every method's confidence in each test answer, by (method, readout), and which questions are unfamiliar.

        The test labels are not read.
        """

        def predictions(x: np.ndarray) -> list[np.ndarray]:
            flags = intervention.probability.unfamiliar(x)
            flags = np.zeros(len(x), dtype=bool) if flags is None else flags
            return [intervention.predictor(x), intervention.probability.predictor(x), flags]

        few = (test[at : at + _PREDICTED] for at in range(0, len(test), _PREDICTED))
        predicted, probability, unfamiliar = _joined(predictions(self.signals(records)) for records in few)
        items = list(zip(test, intervention.adaptive_doses(predicted), strict=True))
        job, edits = partial(jobs.interventions, intervention=intervention), len(intervention.fixed_doses) + 1
        read, found = _joined(self.work("Evaluating", job, items, lambda item: self._tokens(item[0], edits))), {}
        for readout, steered in zip(READOUTS, read, strict=True):
            found["baseline", readout] = raw = unsteered(test, readout)
            for column, name in enumerate([*intervention.fixed_settings(readout), "adaptive_steering"]):
                found[name, readout] = steered[:, column]
            found["constant", readout] = np.full(len(test), 100 * labels(fit).mean())
            for name in BASELINES:
                found[name, readout] = rescale(name, unsteered(fit, readout), labels(fit), raw)
            found["logistic", readout] = 100 * predicted
            found["probability", readout] = 100 * probability
        return found, unfamiliar

    def _sweep(self, records: Sequence[Record], references: References, reach: float | None) -> list[SweepPoint]:
        """The paper's grid alone, or extended to `reach` and then for as long as its end is best."""
        alphas = sorted({*PAPER_ALPHAS, *(alpha for alpha in ALPHAS if alpha <= (reach or 0))})
        sweep, readings = list[SweepPoint](), None
        while new := alphas[len(sweep) :]:
            job = partial(jobs.steered_readings, settings=self.settings, references=references, alphas=new)
            more = Readings(*_joined(self.work("Alpha sweep", job, records, partial(self._tokens, edits=len(new)))))
            readings = readings.beside(more) if readings else more
            sweep = _summarise(alphas, readings, labels(records))
            if reach and alphas[-1] in [best_alpha(sweep, readout) for readout in READOUTS]:
                alphas += [alpha for alpha in ALPHAS if alpha > alphas[-1]][:3]
        return sweep

    def _references(self, pairs: Sequence[Pair], components: Sequence[str]) -> References:
        parts = self.work(
            "Directions", partial(jobs.output_sums, components=components), pairs, lambda p: p.prefix + 2 * p.span
        )
        return References(components, *(sum(sums, torch.zeros(())) / len(pairs) for sums in zip(*parts, strict=True)))

    def signals(self, records: Sequence[Record]) -> np.ndarray:
        if (probed := self.kept_streams(records)) is None:
            job = partial(jobs.probed_streams, settings=self.settings)
            (probed,) = _joined(self.work("Signals", job, records, partial(self._tokens, edits=0)))
        return signals([record.log_probs for record in records], [record.tsld for record in records], probed)

    def _tokens(self, record: Record, edits: int) -> int:
        return len(jobs.prompts_of(self.interview, [record])[0]) + edits * SLOTS_A_SETTING


def _joined(chunks: Iterable[list[np.ndarray]]) -> list[np.ndarray]:
    """For a job whose results each have a row for every record."""
    return [np.concatenate(parts) for parts in zip(*chunks, strict=True)]


def best_alpha(sweep: Sequence[SweepPoint], readout: str) -> float:
    """The lowest ECE among the settings that leave the output whole, and the smallest alpha that has it."""
    whole = [(round(ece, 9), p.alpha) for p in sweep if not p.broken and (ece := p.ece[readout]) is not None]
    return min(whole, default=(0, 0.0))[1]


def _summarise(alphas: Sequence[float], readings: Readings, correct: np.ndarray) -> list[SweepPoint]:
    breaks = broken(readings)
    return [
        SweepPoint(
            alpha,
            bool(breaks[n]),
            float(np.isnan(readings.stated[:, n]).mean()),
            float(readings.digit_mass[:, n].mean()),
            {r: calibration_metrics(getattr(readings, r)[:, n], correct, correct.mean()).ece for r in READOUTS},
        )
        for n, alpha in enumerate(alphas)
    ]


def _stratified(records: Sequence[Record], size: int, seed: int) -> list[Record]:
    """A sample with the accuracy of the whole, on which the best alpha depends more than on anything."""
    rng = random.Random(seed)
    ordered = sorted(records, key=lambda record: (record.correct, rng.random()))
    size = min(size, len(ordered))
    return [ordered[int((n + 0.5) * len(ordered) / size)] for n in range(size)]
