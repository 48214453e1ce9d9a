"""What the model would write after the user's prompts, which shows whether the metric is the one that they mean."""

from collections.abc import Sequence
from itertools import compress

import torch
from torch import Tensor

from cmc.engine.task import Example
from cmc.errors import InputError
from cmc.models.cache import Branch, Cache
from cmc.models.decoder import Decoder
from cmc.models.tokenizer import Tokenizer
from cmc.study.elicit import MIN_DIGIT_MASS
from cmc.study.own_pairs import OwnPair

_SAMPLE = 16  # pairs, spread over the file
_LIKELY = 1000  # next tokens
_NUMBER_ODDS = 10  # how much likelier an id's digits must be than its token, to show that it is a number


def check_ids(
    model: Decoder, tokenizer: Tokenizer, pairs: Sequence[OwnPair], examples: Sequence[Example], memory: int
) -> None:
    """Refuse answer ids that are in range, but that the model would never write: they are another tokenizer's."""
    by_id = [any(not isinstance(answer, str) for answer in (*pair.correct, *pair.incorrect)) for pair in pairs]
    if not any(by_id):
        return
    sample, p = _next_tokens(model, list(compress(examples, by_id)), memory)
    likely = p.topk(min(_LIKELY, p.shape[-1])).values
    best = torch.stack([row[:, [*each.high, *each.low]].amax(1) for each, row in zip(sample, p, strict=True)])
    _check_not_numbers(tokenizer, sample, p, likely[:, 0, -1])
    unlikely = ((best < likely[..., -1]) & (likely.sum(-1) > 0.5)).all(1)  # an untrained model expects nothing
    if 2 * unlikely.sum() > len(sample):
        first = sample[int(unlikely.byte().argmax())]
        read = " and ".join(repr(tokenizer.decode(side[:1])) for side in (first.high, first.low))
        raise InputError(
            f"{first.pair.name}: to this model the answer ids mean {read}. In most pairs neither answer is among its "
            f"{_LIKELY:,} likeliest next tokens, so the ids were made for another tokenizer. Give the answers as text, "
            "as correct and incorrect."
        )


def _check_not_numbers(
    tokenizer: Tokenizer, examples: Sequence[Example], probabilities: Tensor, min_probabilities: Tensor
) -> None:
    """Refuse correct ids that are the answers themselves: the model writes the number 27, and not token 27.

    `probabilities` is [pairs, 2, vocabulary]. A number counts only above its pair's entry in `min_probabilities`.
    """
    suspects = []
    for example, (clean, _), min_probability in zip(examples, probabilities, min_probabilities, strict=True):
        if len(example.high) != 1:
            continue
        (token_id,) = example.high
        spellings = [tokenizer.encode(text) for text in (f"{token_id}", f" {token_id}")]
        number_probability = clean[[tokens[0] for tokens in spellings if len(tokens) == 1]].sum()
        if number_probability > max(_NUMBER_ODDS * clean[token_id], min_probability):
            suspects.append(example)
    if 2 * len(suspects) > len(examples):
        (token_id,) = suspects[0].high
        raise InputError(
            f"{suspects[0].pair.name}: the answer id {token_id} means {tokenizer.decode([token_id])!r}, but the model "
            f"would sooner write the number {token_id}, as in most pairs. So these are numbers, and not token ids. "
            "Give the answers as text, as correct and incorrect."
        )


def check_digits(model: Decoder, tokenizer: Tokenizer, examples: Sequence[Example], memory: int) -> None:
    """Refuse TSLD, which nobody asked for, unless the model is about to write a number."""
    p = _next_tokens(model, examples, memory)[1][:, 0]
    masses = p[:, list(tokenizer.digits.values())].sum(1)
    if masses.mean() < MIN_DIGIT_MASS:
        raise InputError(
            f"These pairs have no answers, and TSLD would mean nothing: only {masses.mean():.0%} of the next-token "
            f"probability is on digits (the model would write {tokenizer.decode([int(p[masses.argmin()].argmax())])!r})"
            ". Add the columns correct and incorrect, or name a metric: --metric kl needs no answers."
        )


def _next_tokens(model: Decoder, examples: Sequence[Example], memory: int) -> tuple[Sequence[Example], Tensor]:
    """A sample, and the probabilities after each one's clean and corrupt prompt: [pairs, 2, vocabulary]."""
    sample, cache, hidden = examples[:: -(-len(examples) // _SAMPLE)], Cache(model, memory), []
    pairs = [example.pair for example in sample]
    for batch in cache.batches([pair.clean for pair in pairs], [pair.prefix + 2 * pair.span for pair in pairs]):
        hidden.append(cache.extend([[Branch(pairs[i].clean), Branch(pairs[i].corrupt)] for i in batch])[0])
    return sample, model.logits(torch.cat(hidden)).softmax(-1).cpu().unflatten(0, (-1, 2))
