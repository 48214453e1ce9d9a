"""Every public call of docs/python.md, with each wrong type for each of its arguments."""

import inspect
from types import SimpleNamespace

import numpy as np
import pandas
import pytest
import torch
from support import PAIRS, ROOT, TINY

import cmc
from cmc.errors import InputError
from cmc.study.asking import Recalibrator

VALUES = {
    "text": "1990",
    "int": 1,
    "float": 0.5,
    "bool": True,
    "none": None,
    "bytes": b"1990",
    "path": PAIRS,
    "texts": ["1990", "2001"],
    "ints": [1, 2],
    "floats": [0.5, 1.5],
    "nested": [[1, 2], [3, 4]],
    "edits": {"m0": torch.zeros_like},
    "function": torch.zeros_like,
    "tensor": torch.full((2, 2), 0.5),
    "object": object(),
}
PATH = "text path"
PROMPT = "text ints"
NAMES = "text texts"
NUMBER = "int float"
# The keys of `VALUES` that have a valid type, by parameter name, or by `call.parameter` where a call differs.
VALID_TYPES = {
    **dict.fromkeys(["path", "run", "file", "to", "source", "folder", "others", "load.name", "model"], PATH),
    **dict.fromkeys(["out", "earlier", "apply", "validate.circuit", "new_study.prompts"], PATH),
    **dict.fromkeys(["name", "method", "rule", "ablation", "level", "use", "device", "dtype", "protocol"], "text"),
    **dict.fromkeys(["text", "prefill", "table", "positions", "recalibrate.components", "run.components"], "text"),
    **dict.fromkeys(["count", "seed", "top", "position", "max_tokens", "k", "attribute.edges"], "int"),
    **dict.fromkeys(["random_circuits", "max_pairs", "sweep_size", "split_seed"], "int"),
    **dict.fromkeys(["ablate", "force", "bos", "greedy", "mib", "control", "steer"], "bool"),
    **dict.fromkeys(["task", "found", "steering", "explanation", "tokenizer"], ""),
    **dict.fromkeys(["clean", "corrupt", "prompts"], "texts nested"),
    **dict.fromkeys(["correct", "incorrect"], "texts ints nested"),
    **dict.fromkeys(["names", "components"], NAMES),
    **dict.fromkeys(["alpha", "max_error", "memory"], NUMBER),
    **dict.fromkeys(["circuit", "circuits", "residual"], "tensor"),
    **dict.fromkeys(["tokens", "validate.k", "run.k"], "ints"),
    "prompt": PROMPT,
    "edges": f"{NAMES} tensor",
    "edits": "edits",
    "columns": "texts",
    "listener": "function",
    "metric": "text function",
    "steps": "int text",
    "patch.positions": "int ints nested",
    "turns": "",
    "chosen": "int ints tensor",
    "hold_out": NUMBER,
    "incident": "bool",
    **dict.fromkeys(["nodes", "found.edges"], "int"),
    **dict.fromkeys(["question", "context"], "text"),
    **dict.fromkeys(["choices", "questions"], "texts"),
}
CALL_NAMES = {
    "cmc": "load new_study open_study load_run explore load_recalibrator ask_file",
    "model": "task read_task built_in_task attribute circuit read_circuit evaluate curve patch effects explain steer "
    "logits generate export contributions activations forward unembed tokens",
    "tokenizer": "encode decode chat",
    "study": "results elicit attribute validate explain recalibrate tune report run compare export",
    "task": "__getitem__ split",
    "found": "intervals circuit node_circuit top_components save to_frame",
    "validation": "to_frame",
    "explanation": "__getitem__",
    "page": "save",
    "recalibrator": "ask ask_all",
}


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    model = cmc.load(TINY, dtype="float32")
    task = model.task(["ab", "cd"], ["xb", "yd"], ["1", "2"], ["3", "4"])
    found = model.attribute(task, "eap")
    run = found.save(tmp_path_factory.mktemp("run"))
    study = cmc.open_study(run, model=model)
    stored_run = cmc.load_run(ROOT / "tests" / "stored" / "0.6.0" / "study")
    return SimpleNamespace(
        cmc=cmc,
        model=model,
        tokenizer=model.tokenizer,
        study=study,
        task=task,
        found=found,
        run=run,
        validation=stored_run.validation,
        explanation=stored_run.explanation,
        page=cmc.explore(found),
        recalibrator=Recalibrator(None, None, None),  # it refuses a wrong type before it reads its fields
    )


def build_required_arguments(api, call):
    """Return a value of a valid type for each parameter of `call` that has no default."""
    circuit = api.found.circuit(5)
    values = dict.fromkeys(["path", "run", "file", "to", "source"], api.run)
    values |= dict.fromkeys(["clean", "corrupt", "prompts", "names", "components", "edges"], ("m0",))
    values |= {"name": str(TINY), "prompt": "a", "text": "a", "tokens": [1], "turns": [("user", "a")]}
    values |= {"chosen": 0, "hold_out": 0.5, "nodes": 1, "folder": api.run, "question": "a", "questions": ["a"]}
    values |= {"task": api.task, "found": api.found, "circuit": circuit, "circuits": [circuit], "residual": circuit}
    parameters = inspect.signature(call).parameters
    return {
        name: values[name] for name in parameters.keys() & values if parameters[name].default is inspect.Parameter.empty
    }


@pytest.mark.parametrize(
    ("owner", "call_name"), [(owner, name) for owner, names in CALL_NAMES.items() for name in names.split()]
)
def test_each_wrong_type_raises_a_value_error_that_names_the_parameter(api, owner, call_name):
    call = getattr(getattr(api, owner), call_name)
    required_arguments = build_required_arguments(api, call)
    for name, parameter in inspect.signature(call).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            continue
        valid_types = VALID_TYPES.get(f"{call_name}.{name}", VALID_TYPES.get(f"{owner}.{name}", VALID_TYPES[name]))
        for value_type, value in VALUES.items():
            if value_type in valid_types.split() or (value is None and parameter.default is None):
                continue
            with pytest.raises(ValueError, match=f"`{name}`"):
                if parameter.kind is parameter.VAR_POSITIONAL:
                    call(value)
                else:
                    call(**required_arguments | {name: value})
    if call_name != "__getitem__":  # the operator takes no keywords
        with pytest.raises(InputError, match="unknown_option"):
            call(**required_arguments, unknown_option=1)


@pytest.mark.parametrize("owner", ["model", "study"])
def test_the_table_has_every_public_method(api, owner):
    methods = dict(inspect.getmembers(type(getattr(api, owner)), inspect.isfunction))
    assert {name for name in methods if not name.startswith("_")} - {"listener"} == set(CALL_NAMES[owner].split())


@pytest.mark.parametrize("setting", ["model", "dataset", "pairs", "prompts", "columns", "limit", "metric", "high"])
@pytest.mark.parametrize("value_type", ["float", "nested", "edits", "tensor", "object"])
def test_a_setting_of_a_wrong_type_is_named(setting, value_type):
    with pytest.raises(InputError, match=setting):
        cmc.new_study(**{"model": TINY, setting: VALUES[value_type]})


@pytest.mark.parametrize("operand", ["m0", ["m0"], None, torch.ones(2, 2), VALUES["edits"]], ids=type)
def test_a_circuit_refuses_an_operand_that_is_no_circuit(api, operand):
    with pytest.raises(InputError):
        _ = api.found.circuit(5) | operand


@pytest.mark.parametrize(
    ("parameter", "call"),
    [
        ("metric", lambda api: api.model.task(["a"], ["b"], metric=lambda logits: logits)),
        ("edits", lambda api: api.model.forward("a", {"m0": lambda activation, hook: activation})),
        ("listener", lambda api: cmc.open_study(api.run, listener=lambda event: None)),
        ("max_tokens", lambda api: api.model.generate("a", max_tokens=-1)),
        ("alpha", lambda api: api.model.steer(api.task, "m0", alpha=float("nan"))),
        ("use", lambda api: api.model.read_task(PAIRS, "kl", use="test")),
        ("memory", lambda api: cmc.load(TINY, memory=-1)),
        ("turns", lambda api: api.tokenizer.chat([{"text": "a"}])),
        ("tokens", lambda api: api.tokenizer.decode([-1])),
    ],
)
def test_an_unusable_function_or_value_is_named(api, parameter, call):
    with pytest.raises(ValueError, match=parameter):
        call(api)


def test_a_list_of_texts_is_not_read_as_token_ids(api):
    for call in (api.model.generate, api.model.logits, api.model.forward, api.model.tokens):
        with pytest.raises(InputError, match="`prompt`"):
            call(["19", "20"])  # both are valid ids of this model


def test_arrays_iterators_and_numpy_scalars_give_the_values_of_lists(api):
    model = api.model
    expected = model.logits([40, 41])
    for prompt in (np.array([40, 41]), torch.tensor([40, 41]), list(torch.tensor([40, 41])), range(40, 42)):
        assert torch.equal(model.logits(prompt), expected)
    expected = model.activations(["ab", "cd"], "m0", -1)["m0"]
    for prompts in (pandas.Series(["ab", "cd"], index=[5, 3]), np.array(["ab", "cd"]), iter(["ab", "cd"])):
        assert torch.equal(model.activations(prompts, {"m0": 1.0}, np.int64(-1))["m0"], expected)
    expected = model.patch(api.task, "m0", [[0], [1]]).effect
    assert model.patch(api.task, "m0", torch.tensor([0, 1])[:, None]).effect == expected
    assert cmc.load(TINY, device=torch.device("cpu"), dtype=torch.float32, memory=2e8).budget.size == 200_000_000
