"""Adapters on the hub, adapters that added tokens, and adapter files that hold nothing to apply."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import peft
import pytest
import torch
from huggingface_hub import constants, hf_api
from safetensors.torch import load_file, save_file
from support import TINY, error, read, save_checkpoint, theirs
from transformers import AutoTokenizer

import cmc
from cmc.models.checkpoint import Checkpoint
from cmc.models.errors import ModelError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

TOKENS = list(range(40, 60))


def add_random_adapter(base_model, **settings):
    torch.manual_seed(0)
    model = peft.get_peft_model(base_model, peft.LoraConfig(**{"r": 4, "target_modules": ["v_proj"]} | settings))
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.2 * torch.randn_like(weight)
    return model.eval()


def compute_logit_error(name, reference_model, tokens=TOKENS):
    expected = reference_model(torch.tensor([tokens])).logits[0].detach()
    return error(cmc.load(name, dtype="float32").forward(tokens), expected)


def update_adapter_config(directory, **changes):
    path = directory / "adapter_config.json"
    path.write_text(json.dumps(read(path) | changes))


class HubHandler(BaseHTTPRequestHandler):
    """Serve each `owner/name` directory under `server.root` as a hub repo. Its commit is the hash of its name."""

    def do_GET(self):
        owner, name, action, *rest = urlsplit(self.path).path.removeprefix("/api/models").split("/")[1:] + [""] * 2
        repo_id = f"{owner}/{name}"
        files = {path.name: path.read_bytes() for path in (self.server.root / repo_id).iterdir()}
        commit = hashlib.sha1(repo_id.encode()).hexdigest()
        status = 200
        headers = {"X-Repo-Commit": commit}
        if action == "resolve":
            body = files.get(rest[1], b"")
            if rest[1] not in files:
                status = 404
                headers["X-Error-Code"] = "EntryNotFound"
        elif action == "tree":
            entries = [
                {"type": "file", "path": path, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
                for path, content in files.items()
            ]
            body = json.dumps(entries).encode()
        else:
            siblings = [{"rfilename": path} for path in files]
            body = json.dumps({"id": repo_id, "sha": commit, "siblings": siblings}).encode()
        self.send_response(status)
        for header in (headers | {"ETag": hashlib.sha1(body).hexdigest(), "Content-Length": len(body)}).items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub_root(tmp_path, monkeypatch):
    """The directory that a local hub serves. It starts with the tiny model as `test/base`."""
    root = tmp_path / "hub"
    shutil.copytree(TINY, root / "test" / "base")
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.root = root
        endpoint = f"http://127.0.0.1:{server.server_port}"
        url_template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
        # transformers caches a client, which would otherwise keep this endpoint in later tests.
        monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "*")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield root
        server.shutdown()


@pytest.mark.parametrize("layout", ["adapter_only", "base_weights", "merged_weights"])
def test_a_hub_adapter_gives_pefts_logits(hub_root, monkeypatch, layout):
    directory = hub_root / "test" / "tuned"
    reference_model = add_random_adapter(theirs(TINY))
    if layout != "adapter_only":
        shutil.copytree(TINY, directory)
    if layout == "merged_weights":
        add_random_adapter(theirs(TINY)).merge_and_unload().save_pretrained(directory)
    reference_model.save_pretrained(directory)
    update_adapter_config(directory, base_model_name_or_path="test/tuned" if layout == "base_weights" else "test/base")

    assert compute_logit_error("test/base", reference_model) > 0.01
    assert compute_logit_error("test/tuned", reference_model) < 1e-4
    assert compute_logit_error("test/tuned", theirs("test/tuned")) < 1e-4

    checkpoint = Checkpoint.find("test/tuned")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert Checkpoint.find("test/tuned") == checkpoint
    assert Checkpoint.find("test/tuned", checkpoint.revision) == checkpoint


def test_hub_adapters_that_name_each_other_are_refused(hub_root):
    for name, base_name in (("first", "second"), ("second", "first")):
        add_random_adapter(theirs(TINY)).save_pretrained(hub_root / "test" / name)
        update_adapter_config(hub_root / "test" / name, base_model_name_or_path=f"test/{base_name}")
    with pytest.raises(ModelError, match="base_model_name_or_path"):
        cmc.load("test/first")


@pytest.fixture(scope="module", params=["tied", "untied"])
def base_directory(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp(request.param)
    return save_checkpoint(directory, "qwen2", 4, 2, tie_word_embeddings=request.param == "tied")


# Some base models pad their embeddings, so that resizing to the tokenizer's length removes rows.
@pytest.mark.parametrize("added_count", [1, 12])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
        {"modules_to_save": ["embed_tokens"]},
        {"modules_to_save": ["lm_head"]},
        {"target_modules": ["embed_tokens", "lm_head"]},
        {"target_modules": ["embed_tokens"]},
    ],
    ids=str,
)
def test_an_adapter_that_added_tokens_gives_pefts_logits(base_directory, tmp_path, settings, added_count):
    tokenizer = AutoTokenizer.from_pretrained(base_directory)
    tokenizer.add_tokens([f"<new{index}>" for index in range(added_count)])
    base_model = theirs(base_directory)
    assert len(tokenizer) != base_model.config.vocab_size
    base_model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    add_random_adapter(base_model, task_type="CAUSAL_LM", **settings).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)

    base_model = theirs(base_directory)
    base_model.resize_token_embeddings(len(tokenizer))
    reference_model = peft.PeftModel.from_pretrained(base_model, tmp_path)
    text = f"a<new{added_count - 1}>b"
    assert cmc.load(tmp_path).tokenizer.encode(text) == tokenizer.encode(text)
    assert compute_logit_error(tmp_path, reference_model, tokenizer.encode(text)) < 1e-4


@pytest.mark.parametrize(
    ("fault", "cause"), [("no_tensors", "no LoRA tensors"), ("empty_tensors", "empty"), ("bin", r"adapter_model\.bin")]
)
def test_an_adapter_without_usable_weights_is_refused(hub_root, fault, cause):
    directory = shutil.copytree(TINY, hub_root / "test" / "tuned")
    add_random_adapter(theirs(TINY)).save_pretrained(directory, safe_serialization=fault != "bin")
    path = directory / "adapter_model.safetensors"
    if fault == "no_tensors":
        save_file({}, path)
    if fault == "empty_tensors":
        save_file({name: torch.empty(0) for name in load_file(path)}, path)
    for name in (directory, "test/tuned"):
        with pytest.raises(ModelError, match=cause):
            cmc.load(name)
