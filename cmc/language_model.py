"""A model that loads on demand, and whose activations can be read and edited. `api.Model` adds circuits to it."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import InitVar, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from cmc.arguments import validate_arguments
from cmc.engine.graph import Graph
from cmc.engine.pairs import check_prompt
from cmc.errors import InputError
from cmc.files import user_path
from cmc.models.activations import Edit, activations, forward
from cmc.models.checkpoint import FINGERPRINT_PREFIXES, Checkpoint
from cmc.models.decoder import Decoder
from cmc.models.in_memory import IN_MEMORY, copy_model
from cmc.models.isolation import isolated
from cmc.models.memory import Budget
from cmc.models.tokenizer import Tokenizer
from cmc.models.weights import load_decoder, pick_device, pick_dtype
from cmc.study.own_pairs import Prompt, tokens_of, wants_bos


@dataclass(eq=False)
class LanguageModel:
    """A prompt is a text, tokenized as written after any BOS, or a list of token ids.

    Each part loads when it is first used, so a study refuses bad input and shows a finished stage without the weights.
    The fields alone describe the model, so another process can make the same one from them.
    """

    name: str  # a hub id or a folder
    device: str = "auto"
    dtype: str = "auto"
    memory: int | None = None  # the budget for activations, in bytes
    add_bos: bool | None = None  # None does as the tokenizer does
    revision: str | None = None  # that of a run, whose model this must be
    found: InitVar[Checkpoint | None] = None  # its checkpoint, if the caller has that already

    def __post_init__(self, found: Checkpoint | None) -> None:
        if found:
            self.checkpoint = found
        if os.path.isdir(folder := user_path(self.name)):
            self.name = str(folder.absolute())
        if self.dtype == "auto":
            self.dtype = str(pick_dtype("auto", pick_device(self.device), self.checkpoint.config)).removeprefix(
                "torch."
            )

    @classmethod
    def copy_of(
        cls, source: Any, tokenizer: Any, device: str, dtype: str, memory: int | None, bos: bool | None
    ) -> Self:
        """From a transformers or PEFT model in memory."""
        checkpoint, decoder, own_tokenizer = copy_model(source, tokenizer, device, dtype)
        name, dtype = (
            f"{source.config.name_or_path or 'a model'} (in memory)",
            str(decoder.dtype).removeprefix("torch."),
        )
        model = cls(name, device, dtype, memory, bos, found=checkpoint)
        model.decoder, model.tokenizer = decoder, own_tokenizer
        return model

    @cached_property
    def checkpoint(self) -> Checkpoint:
        if self.revision and self.revision.startswith(IN_MEMORY):
            raise InputError(
                "This run's model was in memory, with no folder or hub id. Give that model to `cmc.open_study`. For a "
                "run of pairs, you can also save the model and give --model its folder."
            )
        if self.revision and Path(self.name).is_absolute() and not Path(self.name).is_dir():
            raise InputError(f"This run's model is not in {self.name}, which is gone. Give --model its new folder.")
        if self.revision and self.revision.startswith(FINGERPRINT_PREFIXES) and not user_path(self.name).is_dir():
            raise InputError(f"This run's model is a local folder, and is not in {self.name}. Give --model its path.")
        checkpoint = Checkpoint.find(self.name, self.revision)
        if self.revision and not checkpoint.matches(self.revision):
            raise InputError(f"The files in {self.name} are not those that this run was made with. Make a new run.")
        return checkpoint

    @cached_property
    def decoder(self) -> Decoder:
        return load_decoder(self.checkpoint, self.device, self.dtype)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.checkpoint.folder, self.checkpoint.adapter)

    @cached_property
    def graph(self) -> Graph:
        return Graph(self.checkpoint.config.layers, self.checkpoint.config.heads)

    @cached_property
    def budget(self) -> Budget:
        """What batches are sized from. By default it follows the memory that the weights leave free."""
        return Budget(self.decoder.device, self.memory)

    @property
    def bos(self) -> bool:
        """Whether a text is given a BOS."""
        return wants_bos(self.tokenizer, self.add_bos)

    @isolated
    @validate_arguments
    def contributions(self, prompt: Prompt) -> dict[str, Tensor]:
        """What `input` and each head and MLP write to the residual stream: float32 [tokens, width]."""
        return dict(zip(self.graph.sources, self.decoder.contributions(self._tokens(prompt))[0], strict=True))

    @isolated
    @validate_arguments
    def activations(
        self, prompts: Iterable[Prompt], names: str | Iterable[str], position: int | None = None
    ) -> dict[str, Any]:
        """For each name, a list with each prompt's float32 activation. With `position`, its rows there, stacked."""
        each, names = list(prompts), [names] if isinstance(names, str) else list(names)
        if not each or not names:
            raise InputError("Give at least one prompt and one name.")
        tokens = [self._tokens(prompt, name=f"Prompt {index}") for index, prompt in enumerate(each)]
        return self.budget.spend(lambda memory: activations(self.decoder, tokens, names, position, memory))

    @validate_arguments
    def forward(self, prompt: Prompt, edits: Mapping[str, Edit] | None = None) -> Tensor:
        """Float32 logits [tokens, vocabulary]. Each edit gets the named activation and returns its replacement.

        Autograd flows through, to the activations and to whatever the edits use. The weights get no gradient.
        """
        run = torch.set_grad_enabled(torch.is_grad_enabled())(forward)  # which `isolated` alone would turn on
        return isolated(run)(self.decoder, self._tokens(prompt), edits or {}, self.budget.size)

    @isolated
    @validate_arguments
    def unembed(self, residual: Tensor) -> Tensor:
        """The logit lens: the final norm and the unembedding, from [..., width] to [..., vocabulary]."""
        if residual.shape[-1:] != (width := self.decoder.config.width,):
            raise InputError(f"The last dimension must be the model's width, {width}, not {list(residual.shape)}.")
        hidden = self.decoder.hidden(residual.to(self.decoder.device, torch.float32).reshape(-1, width))
        return self.decoder.logits(hidden).view(*residual.shape[:-1], -1)

    @validate_arguments
    def tokens(self, prompt: Prompt) -> list[str]:
        """The text of each of the prompt's tokens, with any BOS: one for each row of an activation."""
        return [self.tokenizer.decode([token]) for token in self._tokens(prompt)]

    def _tokens(self, prompt: Prompt, room: int = 0, name: str = "The prompt") -> list[int]:
        if isinstance(prompt, str):
            self.tokenizer.check_length(prompt, name)
        tokens = tokens_of(self.tokenizer, prompt, self.bos)
        check_prompt(self.decoder.config, tokens, name, room)
        return tokens
