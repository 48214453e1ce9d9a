"""Greedy generation in transformers, in left-padded batches with its KV cache, under CMC's stop rules."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cmc.models.tokenizer import Tokenizer


def generate(
    model: Any, tokenizer: Tokenizer, prompts: Sequence[Sequence[int]], most: int, finished: Callable[[str], bool]
) -> tuple[list[str], Tensor]:
    """One batch: what follows each prompt, and the logits of its first new token."""
    longest, stops = max(map(len, prompts)), sorted(tokenizer.stop_tokens)
    padded = torch.tensor([[-1] * (longest - len(prompt)) + [*prompt] for prompt in prompts], device=model.device)

    def texts(ids: Tensor) -> list[str]:
        return [tokenizer.decode([token for token in row if token not in stops]) for row in ids[:, longest:].tolist()]

    def stop(ids: Tensor, scores: object, **_: object) -> Tensor:
        return torch.tensor([finished(text) for text in texts(ids)], device=ids.device)

    with torch.inference_mode():
        output = model.generate(
            padded.clamp(min=0),
            attention_mask=(padded >= 0).long(),
            max_new_tokens=most,
            do_sample=False,
            repetition_penalty=1.0,
            eos_token_id=stops,
            pad_token_id=stops[0],
            stopping_criteria=[stop],
            return_dict_in_generate=True,
            output_logits=True,
        )
    return texts(output.sequences), output.logits[0]
