"""Downloads, against a stand-in for Hugging Face on the loopback interface."""

import hashlib
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from experiments import probe, write_experiment
from huggingface_hub import constants, file_download

from spacecache.engines.errors import InputError
from spacecache.runtime.model.loading import load_model
from spacecache.runtime.model.presets import DEFAULT_MODEL, PRESETS

ADDRESS = "/prs-eth/LitePT/resolve/main/scannet-semseg-litept-small-v1m1/model/model_best.pth"


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append(self.command)
        self.send_response(self.server.status if self.path == ADDRESS else 404)
        self.send_header("X-Repo-Commit", "a" * 40)
        self.send_header("ETag", hashlib.sha256(self.server.content).hexdigest())
        self.send_header("Content-Length", str(len(self.server.content)))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.server.content)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Publishes a tiny model at the default preset's address."""
    run = write_experiment(tmp_path / "run")
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.model, server.content = load_model(run), (run / "model" / "model_best.pth").read_bytes()
        server.status, server.requests = 200, []
        spec = replace(server.model.spec, name=DEFAULT_MODEL)
        monkeypatch.setitem(PRESETS, DEFAULT_MODEL, replace(PRESETS[DEFAULT_MODEL], spec=spec))
        endpoint = f"http://127.0.0.1:{server.server_port}"
        settings = {
            "ENDPOINT": endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
            monkeypatch.setattr(file_download, name, value, raising=False)  # older releases copy the constants
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_preset_downloads_once_and_names_its_licence(hub, caplog):
    caplog.set_level("INFO", "spacecache")
    assert torch.equal(probe(load_model()), probe(hub.model))
    assert "GET" in hub.requests and "Licence: MIT" in caplog.text
    hub.requests.clear()
    assert torch.equal(probe(load_model()), probe(hub.model))
    assert not hub.requests


def test_a_file_in_the_cache_is_known_by_its_path(hub, tmp_path):
    load_model()
    (file,) = (tmp_path / "cache").rglob("model_best.pth")
    assert all(load_model(path).spec.name == DEFAULT_MODEL for path in (file, *file.parents[:3]))


@pytest.mark.parametrize("status", [401, 403, 404])
def test_a_failed_download_says_what_to_do_and_can_be_retried(hub, status):
    hub.status = status
    with pytest.raises(
        InputError, match=rf"(?s)Could not download[^\n]*{status}.*hf download prs-eth/LitePT.*--preset {DEFAULT_MODEL}"
    ):
        load_model()
    hub.status = 200
    assert load_model().spec.name == DEFAULT_MODEL


def test_an_unreachable_hub_says_what_to_do(hub, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # between the retries
    hub.shutdown()
    hub.server_close()
    with pytest.raises(InputError, match="hf download"):
        load_model()


def test_a_damaged_download_says_how_to_get_a_new_one(hub):
    whole, hub.content = hub.content, hub.content[:-100]
    with pytest.raises(InputError, match=r"(?s)model_best\.pth is cut short.*delete") as error:
        load_model()
    Path(str(error.value).rpartition("delete ")[2].removesuffix(".")).unlink()
    hub.content = whole
    assert load_model().spec.name == DEFAULT_MODEL


def test_a_preset_without_published_weights_asks_for_yours():
    with pytest.raises(InputError, match="--model FOLDER --preset ptv3-base-current"):
        load_model("ptv3-base-current")
