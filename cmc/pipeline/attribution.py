"""The attribution stage: from a run's pairs to its stored scores."""

from collections.abc import Sequence
from dataclasses import asdict, replace

from cmc.api import Model
from cmc.engine.methods import first_pass
from cmc.engine.task import Example, split
from cmc.pipeline.journal import Journal
from cmc.results.attribution import AttributionResult
from cmc.results.folder import ATTRIBUTION, RunFolder
from cmc.results.pairs import Selection
from cmc.results.records import Records
from cmc.study.confidence import target_tokens
from cmc.study.discovery import find_circuit
from cmc.study.elicit import Interview
from cmc.study.next_token import check_digits, check_ids
from cmc.study.own_pairs import OwnPair
from cmc.study.selection import has_opposite, select_opposite
from cmc.study.settings import ANSWERED, Settings
from cmc.study.tasks import pairs_of


def tokenize_pairs(
    model: Model, settings: Settings, pairs: Sequence[OwnPair], guessed_metric: bool, check: bool
) -> Selection:
    """With `check`, the model runs on a sample, to see whether the answer ids or a guessed TSLD mean anything to it."""
    tokenizer = model.tokenizer
    examples = [pair.example(tokenizer, model.checkpoint.config, settings.metric, bool(settings.bos)) for pair in pairs]
    if settings.metric in ANSWERED and settings.task != "greater-than" and check:
        model.budget.spend(lambda memory: check_ids(model.decoder, tokenizer, pairs, examples, memory))
    elif settings.is_tsld:
        if guessed_metric and check:
            model.budget.spend(lambda memory: check_digits(model.decoder, tokenizer, examples, memory))
        # The user's texts can end anyhow, so the numbers are resolved where a confidence prompt ends.
        targets = target_tokens(tokenizer, "Confidence: ", settings.high, settings.low)
        examples = [Example(example.pair, *targets) for example in examples]
    parts = split(pairs_of(examples, settings.metric_name), settings.hold_out or 0, settings.split_seed or 0)
    return Selection(*([examples[index] for index in part] for part in parts))


def make_attribution(
    model: Model,
    folder: RunFolder,
    settings: Settings,
    selection: Selection,
    earlier: RunFolder | None,
    tau: float | None = None,
    cut_answers: int | None = None,
) -> None:
    """`tau` and `cut_answers` describe the selection, and go into the summary."""
    known = _known(earlier, settings, selection) if earlier and settings.edges else None
    opposite = opposite_of(model, folder, settings).discovery if settings.edges else []
    key = [settings.identity, list(map(asdict, selection.discovery + opposite)), bool(known)]
    with Journal(model, folder, "scores", key) as journal:
        found = find_circuit(model, journal, settings, selection, opposite, known)
        summary = replace(found.summary, tau=tau, cut_answers=cut_answers)
        if settings.matches_lengths:
            equal_length_pair_count = sum(not example.pair.unequal for example in selection.discovery)
            summary = replace(summary, equal_length_pair_count=equal_length_pair_count)
        replace(found, summary=summary).write(folder)


def opposite_of(model: Model, folder: RunFolder, settings: Settings) -> Selection:
    """The pairs whose gaps have the other sign, if the run has any. They follow from its records."""
    if not has_opposite(settings):
        return Selection([], [])
    return select_opposite(Records.load(folder), Interview.of(model.tokenizer, settings), settings)


def _known(earlier: RunFolder, settings: Settings, selection: Selection) -> AttributionResult | None:
    """The scores that a mask starts from, if the earlier run has them."""
    before = earlier.settings()
    same = first_pass(before.method) == first_pass(settings.method)
    same = same and set(before.differences(settings, Settings)) <= {"method", "edges"}
    if not same or not earlier.has(ATTRIBUTION) or earlier.has_early_records:  # early records are elicited again
        return None
    found = AttributionResult.load(earlier)
    expected_keys = [pair.key for pair in pairs_of(selection.discovery, settings.metric_name)]
    return found if found.keys.tolist() == expected_keys else None
