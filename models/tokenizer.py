"""A checkpoint's tokenizer and chat template."""

import contextlib
import functools
import json
import re
from collections.abc import Iterable, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import tokenizers
from jinja2 import ext, nodes, parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from tokenizers import normalizers, pre_tokenizers

from cmc.arguments import validate_arguments
from cmc.models.checkpoint import read_json
from cmc.models.config import MAX_TOKENS
from cmc.models.errors import ModelError, TextTooLongError

_TODAY = datetime(2024, 7, 26)  # Llama's template prints the date; this is the one that it falls back on
_SEAM = "\ufdd0"  # a Unicode noncharacter, so no real text holds it


class _Generation(ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing in a prompt."""

    tags = {"generation"}  # noqa: RUF012 (Jinja's declaration)

    def parse(self, parser: parser.Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _read_backend(folder: Path, settings: dict[str, Any], named: Iterable[str], is_llama: bool) -> tokenizers.Tokenizer:
    """tokenizer.json, amended by tokenizer_config.json's `settings` and `named` tokens as transformers amends it."""
    try:
        backend: tokenizers.Tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    except Exception as error:  # the library raises nothing narrower
        raise ModelError(f"Cannot read {folder / 'tokenizer.json'}: {error}. Download or save it again.") from None
    backend.no_truncation()
    backend.no_padding()

    # Llama 2's file puts a space before every stretch of text, which can also split its control tokens.
    named_llama = str(settings.get("tokenizer_class")).startswith("LlamaTokenizer")
    if is_llama and named_llama and getattr(backend.model, "byte_fallback", False):
        where = (
            "never" if settings.get("add_prefix_space") is False else "always" if settings.get("legacy") else "first"
        )
        backend.normalizer = normalizers.Sequence([])
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=where, split=False)

    declared = settings.get("added_tokens_decoder", {})
    backend.add_tokens([tokenizers.AddedToken(**declared[index]) for index in sorted(declared, key=int)])
    added = {token.content for token in backend.get_added_tokens_decoder().values()}
    backend.add_special_tokens([text for text in named if text not in added])
    return backend


class Tokenizer:
    """`folder` holds the model. An `adapter` may bring a tokenizer of its own."""

    def __init__(self, folder: Path, adapter: Path | None = None) -> None:
        configs = [read_json(folder / name, required=False) for name in ("config.json", "generation_config.json")]
        folder = adapter if adapter and (adapter / "tokenizer.json").exists() else folder
        self._settings = read_json(folder / "tokenizer_config.json", required=False)
        named = read_json(folder / "special_tokens_map.json", required=False) | self._settings
        self._named_tokens = {
            key: value["content"] if isinstance(value, dict) else value
            for key, value in named.items()
            if key.endswith("_token") and isinstance(value, str | dict)
        }
        is_llama = configs[0].get("model_type") == "llama"
        self._backend = _read_backend(folder, self._settings, self._named_tokens.values(), is_llama)
        file = folder / "chat_template.jinja"
        self._template_source = file.read_text("utf-8") if file.exists() else self._settings.get("chat_template")

        # Control tokens are matched before normalisation. A seam inside one hides it from that match, and
        # the normaliser then removes the seam, so the model sees the characters as ordinary text.
        own = [self._backend.normalizer] if self._backend.normalizer else []
        self._backend.normalizer = normalizers.Sequence([normalizers.Replace(_SEAM, ""), *own])
        self._controls = {i: t.content for i, t in self._backend.get_added_tokens_decoder().items() if t.special}
        marks = [t.content for t in self._backend.get_added_tokens_decoder().values() if t.content.strip()[1:]]
        self._control_start = re.compile(f"(?={'|'.join(map(re.escape, marks)) or '(?!)'})(.)", re.DOTALL)

        ends = [self._named_id("eos_token")]
        for ids in (config.get("eos_token_id") for config in configs):
            ends += ids if isinstance(ids, list) else [ids]
        self.stop_tokens = frozenset(token for token in ends if token is not None)

        # As in transformers 5, tokenizer.json alone decides whether a plain text gets a BOS: `add_bos_token` does not.
        plain = self._backend.encode("a")
        first: int | None = plain.ids[0] if plain.special_tokens_mask[:1] == [1] else None
        self.adds_bos = first is not None
        self.bos = first if self.adds_bos else self._named_id("bos_token")
        if self.bos is None and "bos_token" not in self._settings:  # as in GPT-2's files, which name no tokens
            self.bos = configs[0].get("bos_token_id")

    def check_length(self, text: str, name: str = "The prompt") -> None:
        """Raise `TextTooLongError` if the character count alone shows that `text` exceeds `MAX_TOKENS` tokens.

        Call it before `encode`, which takes about 300 bytes per character. `name` starts the error message.
        """
        if len(text) > MAX_TOKENS and len(text) > MAX_TOKENS * self._max_token_length:
            raise TextTooLongError(
                f"{name}: the text has {len(text):,} characters, which exceeds the limit of {MAX_TOKENS:,} tokens. "
                "Shorten it."
            )

    @functools.cached_property
    def _max_token_length(self) -> int:
        """An upper bound on the number of characters that one token covers."""
        return max(map(len, self._backend.get_vocab()))

    @validate_arguments
    def encode(self, text: str) -> list[int]:
        """Exactly as written: special tokens are parsed, and no BOS is added."""
        try:
            return list(self._backend.encode(text, add_special_tokens=False).ids)
        except TypeError:
            raise ModelError(f"Cannot tokenize {text!a:.300}: it is not valid Unicode. Give it as UTF-8.") from None

    @validate_arguments
    def decode(self, tokens: Sequence[int]) -> str:
        """The text that these tokens add to a prompt, with any leading space."""
        lead, length = self._new_line
        try:
            return str(self._backend.decode([*lead, *tokens], skip_special_tokens=False))[length:]
        except OverflowError:
            raise ModelError(f"`tokens` must be token ids, but they run from {min(tokens)} to {max(tokens)}.") from None

    def continuation(self, text: str) -> list[int]:
        """The tokens of a text that follows a prompt."""
        self.check_length(text, "The answer")
        lead, tokens = self._new_line[0], self.encode("\n" + text)
        return tokens[len(lead) :] if tokens[: len(lead)] == lead else self.encode(text)

    @functools.cached_property
    def _new_line(self) -> tuple[list[int], int]:
        """Its tokens and decoded length. SentencePiece adds a space at a text's start, and drops one in decoding."""
        tokens = self.encode("\n")
        return tokens, len(self._backend.decode(tokens, skip_special_tokens=False))

    @functools.cached_property
    def digits(self) -> dict[str, int]:
        """Every token that is only digits, by its text."""
        return {text: token for text, token in self._backend.get_vocab().items() if text.isascii() and text.isdigit()}

    @validate_arguments
    def chat(self, turns: Sequence[tuple[str, str] | dict[str, str]], prefill: str = "") -> list[int]:
        """The prompt for the assistant's next turn, after these turns: (role, text), or as transformers takes them.

        The texts stay text, even where they spell a special token. `prefill` is appended after rendering,
        because templates trim a turn's trailing space. A model that is tuned to think first answers directly.
        """
        return self.encode(self._build_prompt(turns, prefill))

    def render_chat(self, turns: Sequence[tuple[str, str]], prefill: str = "") -> str:
        """Return the text of `chat`'s prompt, for another library to tokenize."""
        return self._build_prompt(turns, prefill).replace(_SEAM, "")

    def _build_prompt(self, turns: Sequence[tuple[str, str] | dict[str, str]], prefill: str) -> str:
        if any(isinstance(turn, dict) and not turn.keys() >= {"role", "content"} for turn in turns):
            raise ModelError('Each dict in `turns` must have the keys "role" and "content".')
        said = [(turn["role"], turn["content"]) if isinstance(turn, dict) else turn for turn in turns]
        prompt = self._render(said, add_generation_prompt=True)
        if prompt.rstrip().endswith("<think>"):  # this template has no switch
            prompt += "\n</think>\n\n"
        if prefill and not prefill.startswith(self.reply_space):
            prompt += self.reply_space
        prompt += self._as_text(prefill)
        self.check_length(prompt)
        return prompt

    @functools.cached_property
    def reply_space(self) -> str:
        """The space that starts a reply, where the template leaves it to the model, as Mistral's and Llama 2's do."""
        with contextlib.suppress(ModelError):  # the template may refuse so short a conversation
            asked = self._render([("user", "?")], add_generation_prompt=True)
            if self._render([("user", "?"), ("assistant", "!")], add_generation_prompt=False).startswith(asked + " !"):
                return " "
        return ""

    def _render(self, turns: Sequence[tuple[str, str]], add_generation_prompt: bool) -> str:
        messages = [{"role": role, "content": self._as_text(text)} for role, text in turns]
        try:
            return self._template.render(
                messages=messages,
                tools=None,
                documents=None,
                add_generation_prompt=add_generation_prompt,
                enable_thinking=False,
                **self._named_tokens,
            )
        except jinja2.TemplateError as error:
            raise ModelError(f"The model's chat template failed: {error}") from None

    def _named_id(self, name: str) -> int | None:
        token: int | None = self._backend.token_to_id(self._named_tokens.get(name, ""))
        return token

    def _as_text(self, text: str) -> str:
        self.check_length(text)
        escaped, count = self._control_start.subn(rf"\1{_SEAM}", text)
        if count and (parsed := self._controls.keys() & self.encode(escaped)):
            raise ModelError(
                f"This tokenizer cannot read {self._controls[parsed.pop()]} as plain text. Remove it from {text!r}."
            )
        return escaped

    @functools.cached_property
    def _template(self) -> jinja2.Template:
        source = self._template_source
        if isinstance(source, list):
            source = {entry["name"]: entry["template"] for entry in source}.get("default")
        if not source:
            raise ModelError("This model has no chat template. Use an instruction-tuned model, or --pairs.")

        def refuse(message: str) -> NoReturn:
            raise jinja2.TemplateError(message)

        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[ext.loopcontrols, _Generation]
        )
        sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        return sandbox.from_string(source, {"raise_exception": refuse, "strftime_now": _TODAY.strftime})
