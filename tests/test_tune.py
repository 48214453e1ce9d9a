"""The activated adapter, against PEFT."""

import json
import shutil
import stat

import numpy as np
import peft
import pytest
import torch
from support import TINY, cli, contents, error, read, theirs

import cmc
from cmc.engine.tails import TailStream, tails
from cmc.errors import InputError
from cmc.models.cache import Branch, Cache
from cmc.models.errors import ModelError
from cmc.pipeline import tuning
from cmc.pipeline.adapter_files import remove_stale_adapter
from cmc.report.findings_calibration import against_the_control
from cmc.results.folder import RunFolder
from cmc.study import distilling
from cmc.study.elicit import Interview
from cmc.study.stated import parse_confidence

INVOCATION = [41, 42]
PROMPTS = [[1, 2, 3, 41, 42], [1, 2, 3, 41, 5], [1, 41, 42, 7, 8, 41, 42, 9, 6], [41, 42, 4], [1, 41, 42, 7]]


@pytest.fixture(scope="module")
def adapted(tmp_path_factory):
    """A random activated adapter on every projection, made by PEFT."""
    torch.manual_seed(0)
    config = peft.LoraConfig(
        target_modules="all-linear", alora_invocation_tokens=INVOCATION, task_type="CAUSAL_LM", init_lora_weights=False
    )
    reference, folder = peft.get_peft_model(theirs(TINY), config).eval(), tmp_path_factory.mktemp("alora")
    reference.save_pretrained(folder)
    return cmc.load(folder, dtype="float32"), reference


def padded_logits(reference, prompts):
    longest = max(map(len, prompts))
    ids = torch.tensor([[0] * (longest - len(prompt)) + prompt for prompt in prompts])
    mask = (torch.arange(longest) >= torch.tensor([longest - len(prompt) for prompt in prompts])[:, None]).long()
    with torch.no_grad():
        return reference(input_ids=ids, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits


def test_an_activated_adapter_gives_pefts_logits_however_the_prompts_are_cached(adapted):
    model, reference = adapted
    expected = padded_logits(reference, PROMPTS)
    for prompt, own, rows in zip(PROMPTS, model.activations(PROMPTS, "logits")["logits"], expected, strict=True):
        assert error(own, rows[-len(prompt) :]) < 1e-4 and error(model.forward(prompt), own) < 1e-4
        assert (
            error(sum(model.contributions(prompt).values()), model.activations([prompt], "resid.3")["resid.3"][0])
            < 1e-4
        )
    cache = Cache(model.decoder)
    paths = cache.paths([prompt[:-1] for prompt in PROMPTS])  # which cuts an invocation in two
    hidden, _ = cache.extend([[Branch(prompt[-1:], path)] for prompt, path in zip(PROMPTS, paths, strict=True)])
    assert error(model.decoder.logits(hidden), expected[:, -1]) < 1e-4
    base = cmc.load(TINY, dtype="float32")
    assert torch.equal(model.logits(PROMPTS[1]), base.logits(PROMPTS[1]))
    assert error(model.logits(PROMPTS[0]), base.logits(PROMPTS[0])) > 0.01
    with pytest.raises(InputError, match="activated LoRA"):
        model.attribute(model.task(["ab"], ["cb"], ["1"], ["2"]))


def test_training_on_tails_has_pefts_gradients(adapted):
    (model, reference), prompts = adapted, [[1, 2, 3, 4, 41, 42, 7], [5, 41, 42, 8]]
    kept = tails(cmc.load(TINY, dtype="float32").decoder, prompts, 3, 0, 1 << 26)
    factors = model.decoder.activated.factors
    weights = [each.a.requires_grad_() for each in factors.values()]
    logits = model.decoder.logits(model.decoder.forward(TailStream(model.decoder, kept)))
    gradients = torch.autograd.grad(logits[:, 9].sum(), weights)
    for weight in weights:
        weight.requires_grad_(False)
    sum(reference(input_ids=torch.tensor([prompt])).logits[0, -3:, 9].sum() for prompt in prompts).backward()
    for name, gradient in zip(factors, gradients, strict=True):  # the keys and values are kept in float16
        assert error(gradient, reference.get_parameter(f"base_model.model.{name}.lora_A.default.weight").grad) < 5e-3


def hurry(patch):
    """A tiny random model needs a higher rate."""
    patch.setattr(distilling, "_RATE", 3e-2)
    patch.setattr(distilling, "_LEAST_STEPS", 60)


@pytest.fixture(scope="module")
def tuned(recalibrated, tmp_path_factory):
    run = shutil.copytree(recalibrated, tmp_path_factory.mktemp("tuned") / "run")
    with pytest.MonkeyPatch.context() as patch:
        hurry(patch)
        assert cli("tune", run, "--control") is None
    return run


def test_peft_alone_states_what_was_judged_and_answers_as_the_base_does(tuned, digit_model):
    run, model, base = cmc.load_run(tuned), cmc.load(tuned / "adapter", dtype="float32"), theirs(digit_model)
    reference = peft.PeftModel.from_pretrained(theirs(digit_model), tuned / "adapter")
    interview, test = Interview.of(model.tokenizer, run.settings), [r for r in run.records if r.split == "test"]
    prompts = [interview.second(record.asked, record.answer) for record in test]
    ours = model.activations(prompts, "logits", -1)["logits"]
    assert (
        error(ours, padded_logits(reference, prompts)[:, -1]) < 1e-4 < error(ours, padded_logits(base, prompts)[:, -1])
    )
    first = [interview.first(record.asked) for record in test[:3]]
    assert torch.equal(padded_logits(reference, first), padded_logits(base, first))

    stated = [parse_confidence(model.generate(prompt, max_tokens=10)) for prompt in prompts]
    errors = [(said / 100 - r.correct) ** 2 for said, r in zip(stated, test, strict=True) if said is not None]
    assert run.calibration.method("adapter", "stated").brier == pytest.approx(sum(errors) / len(errors))
    assert not set(run.tuning.places["adapter"]) & set(run.tuning.places["adapter_control"])


def test_it_learns_to_state_its_targets_in_two_digits(digit_model, attributed, monkeypatch):
    monkeypatch.setattr(distilling, "_LEAST_STEPS", 250)
    monkeypatch.setattr(distilling, "_RATE", 1e-2)
    model = cmc.load(digit_model, dtype="float32")
    spelling = distilling.Spelling.of(Interview.of(model.tokenizer, cmc.load_run(attributed).settings))
    prompts, targets = [[n, n, *spelling.invocation] for n in (7, 99)], [0.05, 0.72]
    whole = [prompt + spelling.of_target(target) for prompt, target in zip(prompts, targets, strict=True)]
    training = distilling.Training(
        model.decoder, spelling, tails(model.decoder, whole, spelling.tail, 1, 1 << 26), targets, 0
    )
    state = training.run(training.start(distilling.modules_of(["m1", "m2", "a1"])), range(len(training.batches)))
    model.decoder = distilling.activated(model.decoder, spelling, state)
    assert [model.generate(prompt) for prompt in prompts] == ["05", "72"]


def test_it_resumes_exactly_and_never_reads_the_test_labels(tuned, recalibrated, tmp_path, monkeypatch):
    run, original, calls = shutil.copytree(recalibrated, tmp_path / "run"), distilling.Training.run, []

    def dying(self, state, steps):
        calls.append(steps.start)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return original(self, state, steps)

    text = (run / "records.jsonl").read_text()
    flipped = [
        line.replace('"correct": false', '"correct": true') if '"split": "test"' in line else line
        for line in text.splitlines(True)
    ]
    (run / "records.jsonl").write_text("".join(flipped))
    hurry(monkeypatch)
    monkeypatch.setattr(distilling.Training, "run", dying)
    assert cli("tune", run, "--control") and not (run / "adapter").exists()
    assert cli("tune", run, "--control") is None and calls[:4] == [0, 25, 50, 50]
    weights = "adapter/adapter_model.safetensors"
    assert (run / weights).read_bytes() == (tuned / weights).read_bytes()


def test_its_figures_stay_in_the_calibration_and_an_edited_card_is_kept(tuned, attributed, tmp_path):
    run = shutil.copytree(tuned, tmp_path / "run")
    assert cli("report", run, attributed) is None and cli("recalibrate", run, "--sweep-size", 6) is None
    assert [each["name"] for each in read(run / "calibration.json")["methods"]].count("adapter") == 2
    assert "The predictor that it learns from" in (run / "report.html").read_text()
    (run / "adapter" / "README.md").write_text("mine")
    before = contents(run)
    assert "not as `tune` left it" in cli("tune", run) and contents(run) == before


def test_tuning_again_keeps_the_modes_of_the_adapter(tuned, tmp_path):
    run = shutil.copytree(tuned, tmp_path / "run")
    expected_modes = dict.fromkeys(run.glob("adapter/*"), 0o600) | {run / "adapter": 0o700}
    assert len(expected_modes) == 4
    for path, mode in expected_modes.items():
        path.chmod(mode)
    assert cli("tune", run, "--control") is None
    assert {path: stat.S_IMODE(path.stat().st_mode) for path in expected_modes} == expected_modes


def test_a_stale_adapter_leaves_its_private_directory(tuned, tmp_path):
    run = shutil.copytree(tuned, tmp_path / "run")
    (run / "adapter").chmod(0o700)
    with remove_stale_adapter(RunFolder(run), print):
        (run / "tuning.json").unlink()
    assert list((run / "adapter").iterdir()) == []
    assert stat.S_IMODE((run / "adapter").stat().st_mode) == 0o700


def test_the_circuit_is_credited_only_where_it_beats_the_control(attributed):
    records = list(cmc.load_run(attributed).records)
    perfect, places = np.array([100.0 * r.correct for r in records]), {"adapter": ["m1"], "adapter_control": ["m2"]}
    for control, advantage, verdict in (
        (perfect, 0, "does not show"),
        (0 * perfect + perfect.mean(), 1, "is the better"),
    ):
        read = np.stack([perfect, control], 1)[..., None].repeat(2, 2)
        result = tuning._judged(read, records, records, places, 1, 1)
        assert result.advantage.value == pytest.approx(advantage) and verdict in against_the_control(result)


def test_the_adapter_holds_no_local_path(tuned, digit_model):
    for content in contents(tuned / "adapter").values():
        assert str(digit_model.parent).encode() not in content


def test_the_adapter_follows_a_moved_model_and_refuses_changed_weights(tuned, digit_model, tmp_path):
    run = shutil.copytree(tuned, tmp_path / "run")
    prompt = [7, *read(run / "adapter" / "adapter_config.json")["alora_invocation_tokens"]]
    expected = cmc.load(run / "adapter").logits(prompt)
    moved = digit_model.rename(tmp_path / "moved")
    try:
        with pytest.raises(ModelError, match="--model"):
            cmc.load(run / "adapter")
        assert cli("tune", run, "--control", "--model", moved) is None
        assert torch.equal(cmc.load(run / "adapter").logits(prompt), expected)
        assert read(run / "adapter" / "adapter_config.json")["base_model_name_or_path"] == "moved"
    finally:
        moved.rename(digit_model)

    changed = shutil.copytree(digit_model, tmp_path / "changed")
    adapter = shutil.copytree(run / "adapter", tmp_path / "sent")
    config_path = adapter / "adapter_config.json"
    config_path.write_text(json.dumps(read(config_path) | {"base_model_name_or_path": str(changed)}))
    assert torch.equal(cmc.load(adapter).logits(prompt), expected)
    weights = (changed / "model.safetensors").read_bytes()
    (changed / "model.safetensors").write_bytes(weights[:-4] + bytes(4))
    with pytest.raises(ModelError, match="changed since"):
        cmc.load(adapter)


@pytest.mark.parametrize("edited_files", [[], ["README.md"]])
def test_a_new_circuit_removes_the_adapter_but_no_edited_file(tuned, study, tmp_path, edited_files):
    run = shutil.copytree(tuned, tmp_path / "run")
    for name in edited_files:
        (run / "adapter" / name).write_text("edited")
    (run / "attribution.json").unlink()
    assert cli("attribute", *study, "--max-pairs", 2, "--out", run) is None
    assert [path.name for path in run.glob("adapter/*")] == edited_files
