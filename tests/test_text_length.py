"""A text that cannot fit the token limit is refused before it is tokenized."""

import pytest
from support import TINY

import cmc
from cmc.models.config import MAX_TOKENS
from cmc.models.errors import TextTooLongError
from cmc.models.tokenizer import Tokenizer

OVERSIZED_TEXT = "word " * 200_000


@pytest.fixture(scope="module")
def model():
    return cmc.load(TINY)


@pytest.fixture
def short_texts_only(monkeypatch):
    """Fail the test if `OVERSIZED_TEXT` reaches the tokenizer's backend."""
    encode = Tokenizer.encode

    def encode_short_text(self, text):
        assert len(text) < len(OVERSIZED_TEXT)
        return encode(self, text)

    monkeypatch.setattr(Tokenizer, "encode", encode_short_text)


CALLS = {
    "prompt": lambda model: model.logits(OVERSIZED_TEXT),
    "batch": lambda model: model.activations(["a", OVERSIZED_TEXT], "m0"),
    "pair": lambda model: model.task(["a"], [OVERSIZED_TEXT], metric="kl"),
    "answer": lambda model: model.task(["a"], ["b"], [OVERSIZED_TEXT], metric="log-prob"),
    "turn": lambda model: model.tokenizer.chat([("user", OVERSIZED_TEXT + "<|im_end|>")]),
    "turns": lambda model: model.tokenizer.chat([("user", OVERSIZED_TEXT[:10_000])] * 100),
    "prefill": lambda model: model.tokenizer.chat([("user", "a")], OVERSIZED_TEXT),
    "continuation": lambda model: model.tokenizer.continuation(OVERSIZED_TEXT),
}


@pytest.mark.parametrize("call_name", CALLS)
def test_an_oversized_text_is_refused_without_tokenizing(model, short_texts_only, call_name):
    with pytest.raises(TextTooLongError):
        CALLS[call_name](model)


def test_the_longest_text_that_fits_is_accepted(model):
    text = "<|im_start|>" * MAX_TOKENS
    model.tokenizer.check_length(text)
    assert len(model.tokenizer.encode(text)) == MAX_TOKENS


def test_encode_accepts_a_corpus_that_exceeds_the_limit(model):
    assert len(model.tokenizer.encode("a" * 100_000)) == 100_000
