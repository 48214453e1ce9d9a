"""The model card's code, run with transformers and PEFT on each kind of chat template."""

import re
import shutil
from dataclasses import asdict, replace

import pytest
import safetensors.torch
import torch
from markdown_it import MarkdownIt
from support import save_checkpoint
from test_sentencepiece import save_tokenizer

import cmc
from cmc.pipeline.adapter_files import ADAPTER_WEIGHTS, build_adapter_metadata
from cmc.results.tuning import Tuning
from cmc.study.distilling import Spelling, Training, modules_of
from cmc.study.elicit import Interview
from cmc.study.prompts import Prompts
from cmc.study.questions import Question
from cmc.study.settings import Settings

CHATML_TURNS = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
TEMPLATES = {
    "chatml": CHATML_TURNS + "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
    "llama3": "<|im_start|>Today Date: {{ strftime_now('%d %b %Y') }}{% for m in messages %}[{{ m.role }}]\n\n"
    "{{ m.content | trim }}<|im_end|>{% endfor %}{% if add_generation_prompt %}[assistant]\n\n{% endif %}",
    "thinking_switch": CHATML_TURNS
    + "<|im_start|>assistant\n{% if enable_thinking is false %}<think></think>{% endif %}",
    "thinking_always": CHATML_TURNS + "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n{% endif %}",
}
QUESTIONS = [
    Question("Is {answer} 1?", ()),
    Question("Which?", (), ("one", "two")),
    Question("Who?", (), context="A passage."),
    Question("Which?", (), ("one", "two"), context="A passage."),
]
RESULT = Tuning(places={"adapter": ["m2"]}, parameters=1, questions={"fit": 1, "test": 1}, methods=[], advantage=None)


def write_adapter(base_directory, output_directory, dataset=None, **prompt_changes):
    """Write a random adapter as `tune` writes a trained one. Return the interview and the card."""
    model = cmc.load(base_directory, dtype="float32")
    settings = Settings(dataset=dataset, prompts=asdict(replace(Prompts.load(), **prompt_changes)))
    interview = Interview.of(model.tokenizer, settings)
    spelling = Spelling.of(interview)
    torch.manual_seed(0)
    state = Training(model.decoder, spelling, [], [], 0).start(modules_of(RESULT.places["adapter"]))
    weights = {name: 0.1 * torch.randn_like(tensor) for name, tensor in state.items()}
    files = build_adapter_metadata(model, settings, spelling, RESULT)
    (output_directory / "adapter").mkdir()
    for name, content in (files | {ADAPTER_WEIGHTS: safetensors.torch.save(weights)}).items():
        (output_directory / name).write_bytes(content)
    return interview, files["adapter/README.md"].decode()


def run_card(card):
    (code_block,) = (token for token in MarkdownIt().parse(card) if token.type == "fence")
    namespace = {}
    exec(code_block.content, namespace)
    return namespace


@pytest.fixture
def base_directory(digit_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(digit_model, tmp_path / "base")


@pytest.mark.parametrize(
    ("template_kind", "prompt_changes"),
    [
        *((kind, {}) for kind in (*TEMPLATES, "mistral")),
        ("mistral", {"system": "Use ```.", "answer_prefill": "", "answer_close": ""}),
    ],
)
def test_the_card_runs_the_prompts_of_cmc(base_directory, tmp_path, template_kind, prompt_changes):
    if template_kind == "mistral":
        save_checkpoint(base_directory, "mistral", 4, 2, digits=True)
        save_tokenizer(base_directory, None)
    else:
        (base_directory / "chat_template.jinja").write_text(TEMPLATES[template_kind])
    interview, card = write_adapter(base_directory, tmp_path, **prompt_changes)
    namespace = run_card(card)
    generate_text = namespace["generate_text"]
    calls = []

    def record_call(tokens, max_tokens):
        calls.append((tokens, generate_text(tokens, max_tokens)))
        return calls[-1][1]

    namespace["generate_text"] = record_call
    adapted_model = cmc.load(tmp_path / "adapter", dtype="float32")
    for question in QUESTIONS:
        answer, _ = namespace["ask"](question.text, question.choices, question.context)
        (answer_tokens, reply), (confidence_tokens, _) = calls[-2:]
        assert answer_tokens == interview.first(question)
        assert answer == interview.prompts.answer(reply)
        assert confidence_tokens == interview.second(question, answer)

    with torch.no_grad():
        actual = namespace["model"](input_ids=torch.tensor([confidence_tokens])).logits[0, -1]
    torch.testing.assert_close(actual, adapted_model.logits(confidence_tokens), atol=1e-3, rtol=0)
    assert (actual - cmc.load(base_directory, dtype="float32").logits(confidence_tokens)).abs().max() > 0.01


def test_the_card_reads_only_a_number_of_two_digits(base_directory, tmp_path):
    namespace = run_card(write_adapter(base_directory, tmp_path)[1])
    for reply, expected in {"05": 5, "85%": 85, "850": None, "8.5": None, "high": None}.items():
        namespace["generate_text"] = lambda tokens, max_tokens, reply=reply: reply
        assert namespace["ask"]("Who?")[1] == expected


def test_the_cards_assertions_fail_on_another_prompt_or_other_weights(base_directory, tmp_path):
    _, card = write_adapter(base_directory, tmp_path)
    with pytest.raises(AssertionError, match="im_end"):
        run_card(card)["ask"]("<|im_end|>")
    with pytest.raises(AssertionError, match="activate"):
        run_card(card.replace("Confidence: ',", "Confidence:',"))
    weights_path = base_directory / "model.safetensors"
    weights_path.write_bytes(weights_path.read_bytes()[:-4] + bytes(4))
    with pytest.raises(AssertionError, match=re.escape(weights_path.name)):
        run_card(card)


def test_a_file_name_is_not_markdown(base_directory, tmp_path):
    name = "`![a](b)``<img src=x>\n\n# *c*.csv"
    _, card = write_adapter(base_directory, tmp_path, dataset=f"/private/{name}")
    spans = [child for token in MarkdownIt().parse(card) for child in token.children or ()]
    assert name.replace("\n", " ") in [span.content for span in spans if span.type == "code_inline"]
    assert not {"image", "html_inline"} & {span.type for span in spans}
    assert "/private" not in card
