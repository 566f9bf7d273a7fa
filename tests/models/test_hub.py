"""Loading from a repository, against a small Hub on loopback."""

import hashlib
import shutil
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from huggingface_hub import constants

from latentcache.errors import MissingError
from latentcache.models import get_family, identify_vae, vae_fingerprint
from latentcache.models.files import HubRefusalError, HubUnreachableError
from latentcache.models.text import TextEncoder, identify_text
from tests.models.oracle import pipeline_for
from tests.tiny import tiny_vae

SDXL = get_family("sdxl")


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.answer()

    def do_GET(self):
        if "/resolve/" not in self.path:
            self.send_error(404)
            return
        self.server.downloads.append(self.path.split("/", 5)[-1])
        self.wfile.write(self.answer())

    def answer(self):
        _, owner, name, _, _, inside = self.path.split("/", 5)
        repo, body = self.server.root / owner / name, b""
        headers = {"X-Repo-Commit": self.server.commit}
        if self.server.rationed[self.command, inside] > 0:
            self.server.rationed[self.command, inside] -= 1
            status, headers = 429, self.server.ration
        elif self.server.refusal:
            status, headers = self.server.refusal
        elif not repo.exists():
            status, headers = 401, {"X-Error-Code": "RepoNotFound"}
        elif not (repo / inside).is_file():
            status, headers["X-Error-Code"] = 404, "EntryNotFound"
        else:
            status, body = 200, (repo / inside).read_bytes()
            headers["ETag"] = f'"{hashlib.sha1(body).hexdigest()}"'
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(key, str(value))
        self.end_headers()
        return body

    def log_message(self, *_):
        pass


class Hub(ThreadingHTTPServer):
    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), Handler)
        self.root, self.commit, self.refusal, self.downloads = root, "a" * 40, None, []
        self.rationed, self.ration = Counter(), {}  # how often each request gets a 429, and with which headers
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = Hub(tmp_path / "hub")
    endpoint = f"http://127.0.0.1:{server.server_port}"
    settings = {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(tmp_path / "downloads"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(constants, name, value)
    monkeypatch.setattr("latentcache.storage.inputs.SETTLE_NS", 0)
    yield server
    server.stop()


def test_only_the_vae_of_the_default_pipeline_is_downloaded(hub):
    family, pipe = get_family("flux1"), pipeline_for("flux1")
    pipe.save_pretrained(hub.root / family.repo)
    assert identify_vae(family, None) == identify_vae(family, pipe.vae)
    assert hub.downloads == ["vae/config.json", "vae/diffusion_pytorch_model.safetensors"]


def test_only_the_text_encoders_are_downloaded_and_then_work_offline(hub):
    family, pipe = get_family("flux1"), pipeline_for("flux1")
    pipe.save_pretrained(hub.root / family.repo)
    assert identify_text(family, None) == identify_text(family, hub.root / family.repo)
    assert {path.split("/")[0] for path in hub.downloads} == {
        "model_index.json",
        "text_encoder",
        "text_encoder_2",
        "tokenizer",
        "tokenizer_2",
    }
    hub.stop()
    assert TextEncoder(family, None, torch.device("cpu")).encode(["a fox"])[0].tensors["prompt_embeds"].shape[0] == 512


def test_a_folder_or_a_file_inside_a_repository(hub):
    vae = tiny_vae("sdxl")
    vae.save_pretrained(hub.root / "owner/models/vaes/second")
    assert identify_vae(SDXL, "owner/models/vaes/second") == identify_vae(SDXL, vae)
    assert vae_fingerprint(SDXL, "owner/models/vaes/second/diffusion_pytorch_model.safetensors")
    with pytest.raises(MissingError, match=r"owner/models has no config\.json"):
        vae_fingerprint(SDXL, "owner/models")


def test_new_weights_under_the_same_name_change_stamp_and_identity(hub):
    tiny_vae("sdxl").save_pretrained(hub.root / SDXL.default_vae)
    stamp = vae_fingerprint(SDXL, None)
    assert vae_fingerprint(SDXL, None) == stamp
    newer = tiny_vae("sdxl", seed=1)
    newer.save_pretrained(hub.root / SDXL.default_vae)
    hub.commit = "b" * 40
    assert vae_fingerprint(SDXL, None) != stamp
    assert identify_vae(SDXL, None) == identify_vae(SDXL, newer)


OUTAGES = {
    "no network": lambda hub, _: hub.stop(),
    "offline mode": lambda _, monkeypatch: monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True),
    "server error": lambda hub, _: setattr(hub, "refusal", (503, {})),
}


@pytest.mark.parametrize("outage", OUTAGES)
def test_without_the_hub_only_what_was_downloaded_works(hub, outage, monkeypatch, tmp_path):
    tiny_vae("sdxl").save_pretrained(hub.root / SDXL.default_vae)
    before = vae_fingerprint(SDXL, None), identify_vae(SDXL, None)
    OUTAGES[outage](hub, monkeypatch)
    assert (vae_fingerprint(SDXL, None), identify_vae(SDXL, None)) == before
    shutil.rmtree(tmp_path / "downloads")
    with pytest.raises(HubUnreachableError, match=r"^Cannot reach the Hugging Face Hub .* give --vae a local copy\.$"):
        identify_vae(SDXL, None)


@pytest.fixture
def waits(monkeypatch):
    """The seconds of each pause between attempts, which is skipped."""
    seen = []
    monkeypatch.setattr("latentcache.storage.retries._sleep", lambda _, seconds: seen.append(seconds))
    return seen


@pytest.mark.parametrize("ration", [{"Retry-After": "40"}, {"RateLimit": '"resolvers";r=0;t=40'}])
def test_a_used_up_quota_is_waited_out(hub, waits, ration, caplog):
    vae = tiny_vae("sdxl")
    vae.save_pretrained(hub.root / SDXL.default_vae)
    hub.ration = ration
    hub.rationed.update({("HEAD", "vae/config.json"): 1, ("HEAD", "diffusion_pytorch_model.safetensors"): 2})
    assert identify_vae(SDXL, None) == identify_vae(SDXL, vae)
    assert list(map(int, waits)) == [40] * 3
    assert "asks to wait 40 s. Run `hf auth login`" in caplog.text

    hub.refusal = 429, ration
    assert identify_vae(SDXL, None) == identify_vae(SDXL, vae)
    assert len(waits) == 3  # what has been downloaded needs no waiting


def test_a_refusal_in_the_middle_leaves_no_optional_file_out(hub, waits):
    family = get_family("z-image")
    pipeline_for("z-image").save_pretrained(hub.root / family.repo)
    hub.rationed["HEAD", "tokenizer/chat_template.jinja"] = 2
    assert identify_text(family, None) == identify_text(family, hub.root / family.repo)
    assert len(waits) == 2


def test_a_quota_that_does_not_return_is_named(hub, waits):
    hub.refusal = 429, {"Retry-After": "4000"}
    with pytest.raises(HubUnreachableError, match=r"4000 s of waiting.* give --vae a local copy"):
        identify_vae(SDXL, None)


@pytest.mark.parametrize("status", [401, 403])
def test_a_gated_repository_says_how_to_get_in(hub, status):
    hub.refusal = status, {"X-Error-Code": "GatedRepo"}
    with pytest.raises(HubRefusalError, match=r"FLUX\.1-dev is gated\. Accept its terms .* `hf auth login`"):
        identify_vae(get_family("flux1"), None)


@pytest.mark.parametrize("refusal", [None, (404, {})], ids=["hub", "mirror"])
def test_an_unknown_name_is_neither_gated_nor_offline(hub, refusal):
    hub.refusal = refusal
    with pytest.raises(MissingError, match="models/typo is not a local path, and the Hugging Face Hub has no such"):
        identify_vae(SDXL, "models/typo")
