"""Tokenizers of Mistral's and Llama 2's kind, which write a space as a token's first character or as a token apart."""

import json
import shutil
from dataclasses import replace

import pytest
import tokenizers
import torch
from safetensors.torch import load_file, save_file
from support import cli, error, ours, read_lines, theirs
from tokenizers import decoders, normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer

from cmc.models.cache import Cache
from cmc.models.tokenizer import Tokenizer
from cmc.study.elicit import Interview
from cmc.study.prompts import Prompts
from cmc.study.questions import Question
from cmc.study.settings import Settings
from cmc.study.signals import streams

SPACE = "\u2581"
TEXTS = ["85", " a b", "<s>[INST] a</s>b", "a </s><s>P  b\n 1989"]
# As in Mistral's, a system prompt goes with the last question, and a reply starts with a space.
TEMPLATE = """{% set system = messages[0].content + ' ' if messages[0].role == 'system' else '' %}
{% for m in messages if m.role != 'system' %}
{% if m.role == 'user' %}{{ '<s>[INST] ' + (system if loop.last else '') + m.content + ' [/INST]' }}
{%- else %}{{ ' ' + m.content + eos_token }}{% endif %}
{% endfor %}"""


def save_tokenizer(folder, family, prepends=False, bos=True, **settings):
    """`prepends` gives the older layout, in which the normaliser adds the first space.

    Digits have the same ids as in `digit_model`.
    """
    merges = [(SPACE, each) for each in 'aCP"{'] + [("]", "{"), ('"', "}")]
    pieces = [*map(chr, range(33, 127)), SPACE, *map("".join, merges), *(f"<0x{n:02X}>" for n in range(153))]
    vocabulary = {piece: n for n, piece in enumerate([*pieces, "<unk>", "<s>", "</s>"])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    if prepends:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend(SPACE), normalizers.Replace(" ", SPACE)])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    backend.decoder = decoders.Sequence(steps)
    backend.add_special_tokens(["<unk>", "<s>", "</s>"])
    if bos:
        backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 256)])
    backend.save(str(folder / "tokenizer.json"))
    settings |= {"tokenizer_class": "LlamaTokenizer", "bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    if family:
        (folder / "config.json").write_text(json.dumps({"model_type": family}))
    return Tokenizer(folder)


def interview_in(folder, **prompts):
    return Interview(Tokenizer(folder), replace(Prompts.load(), **prompts), Settings.high, Settings.low)


@pytest.fixture(scope="module")
def folder(digit_model, tmp_path_factory):
    folder = shutil.copytree(digit_model, tmp_path_factory.mktemp("pieces") / "model")
    tokenizer = save_tokenizer(folder, None)
    weights = load_file(folder / "model.safetensors")
    embeddings = weights["model.embed_tokens.weight"]
    embeddings[tokenizer.continuation(' "')] = embeddings[tokenizer.continuation('"')]  # so that answers end
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


@pytest.mark.parametrize("settings", [{}, {"legacy": True}, {"add_prefix_space": False}])
@pytest.mark.parametrize("prepends", [False, True])
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_tokens_equal_those_of_transformers(tmp_path, family, prepends, settings):
    tokenizer = save_tokenizer(tmp_path, family, prepends, **settings)
    reference = AutoTokenizer.from_pretrained(tmp_path)
    assert list(map(tokenizer.encode, TEXTS)) == reference(TEXTS, add_special_tokens=False).input_ids


@pytest.mark.parametrize("add_bos_token", [False, True])
@pytest.mark.parametrize("bos", [False, True])
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_plain_text_gets_a_bos_as_in_transformers(tmp_path, family, bos, add_bos_token):
    tokenizer = save_tokenizer(tmp_path, family, bos=bos, add_bos_token=add_bos_token)
    assert tokenizer.bos == 256
    assert [256] * tokenizer.adds_bos + tokenizer.encode("a") == AutoTokenizer.from_pretrained(tmp_path).encode("a")


@pytest.mark.parametrize("prepends", [False, True])
@pytest.mark.parametrize("text", ["Paris", " Paris", "1989", " 1989", " ", ""])
def test_a_continuation_neither_gains_nor_loses_a_space(tmp_path, prepends, text):
    tokenizer = save_tokenizer(tmp_path, "mistral", prepends)
    reference = AutoTokenizer.from_pretrained(tmp_path)
    tokens = reference.encode("b:" + text)[len(reference.encode("b:")) :]
    assert tokenizer.continuation(text) == tokens and tokenizer.decode(tokens) == text


@pytest.mark.parametrize("prefill", ["Confidence: ", "", " Sure: "])
def test_prompts_start_the_template_s_own_replies_and_end_in_the_bare_space(tmp_path, prefill):
    save_tokenizer(tmp_path, "mistral")
    interview, reference = interview_in(tmp_path, confidence_prefill=prefill), AutoTokenizer.from_pretrained(tmp_path)
    question = Question("Where?", ())
    turns = [*interview.prompts.second_turn(question, "Paris"), ("assistant", prefill.lstrip() + "85")]
    whole = reference.apply_chat_template([{"role": role, "content": text} for role, text in turns])["input_ids"]
    first, second = interview.first(question), interview.second(question, "Paris")
    assert reference.convert_ids_to_tokens(whole[len(first) - 1 :][:2]) == [SPACE + '"', "P"]
    assert reference.convert_ids_to_tokens(whole[len(second) - 1 :]) == [SPACE, "8", "5", "</s>"]
    assert (first, second) == (whole[: len(first)], whole[: len(second)])
    assert list(map(reference.convert_ids_to_tokens, interview.targets)) == [list("778899"), list("011223")]


@pytest.mark.parametrize("system", ["", "Be brief."])
def test_the_probe_reads_just_before_and_just_after_the_answer(folder, system):
    interview, question = interview_in(folder, system=system), Question("Where?", ())
    found = streams(Cache(ours(folder)), interview, [(question, "Paris")])[0]
    prompt, vocabulary = interview.second(question, "Paris"), tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    places = [prompt.index(vocabulary.token_to_id("P")) - 1, prompt.index(vocabulary.token_to_id('"}'))]
    stream = theirs(folder)(torch.tensor([prompt]), output_hidden_states=True).hidden_states[2][0]
    assert error(found, stream[places].flatten()) < 1e-4


@pytest.mark.slow
def test_the_whole_study_runs(folder, study, tmp_path):
    sizes = ["--limit", 20, "--max-pairs", 2, "--k", 20, "--sweep-size", 5]
    assert cli("run", *study, "--model", folder, *sizes, "--out", tmp_path) is None
    assert all(record["digit_mass"] > 0.5 for record in read_lines(tmp_path / "records.jsonl"))
    assert (tmp_path / "calibration.json").exists() and (tmp_path / "report.html").exists()
