"""Against a stand-in for the Hub on this machine, through the real client."""

import base64
import hashlib
import io
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from huggingface_hub import constants

from hf_specgen import load_drafter

from ..support.networks import network_drafter
from .test_folder import offered


class Hub(BaseHTTPRequestHandler):
    def reply(self, status, content=b"", **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(content), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def do_GET(self):
        if self.path.startswith("/api/models/"):
            return self.reply(200, json.dumps({"id": "me/drafter", "private": False}).encode())
        files = self.server.files
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        if (content := files.get(self.path.rpartition("/")[2])) is None:
            return self.reply(404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        return self.reply(200, content, ETag=f'"{hashlib.sha1(content).hexdigest()}"', X_Repo_Commit=commit)

    do_HEAD = do_GET

    def do_POST(self):
        body, address = (
            self.rfile.read(int(self.headers["Content-Length"])),
            f"http://{self.headers['Host']}/me/drafter",
        )
        answer = {"url": address, "commitUrl": f"{address}/commit/1", "commitOid": "1"}
        answer["pullRequestUrl"] = f"{address}/discussions/1"
        self.server.posted.append(self.path)
        if "/preupload/" in self.path:
            paths = [file["path"] for file in json.loads(body)["files"]]
            answer = {"files": [{"path": path, "uploadMode": "regular", "shouldIgnore": False} for path in paths]}
        elif "/commit/" in self.path:
            files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
            self.server.files.update({file["path"]: base64.b64decode(file["content"]) for file in files})
            self.server.commits += 1
        self.reply(200, json.dumps(answer).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.commits, server.posted = {}, 0, []
        address = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def test_push_and_load(llama, hub):
    hub.files["README.md"] = b"My own words."
    drafter = load_drafter(llama, "echo", budget=8, exit_layer=3)
    cold = offered(llama, drafter).passes
    assert drafter.push_to_hub("me/drafter", token="test").endswith("/me/drafter/commit/1")
    assert (sorted(hub.files), hub.commits) == (["README.md", "config.json", "drafter.safetensors"], 1)
    assert hub.files["README.md"].startswith(b"My own words.")
    assert b'"me/drafter"' in hub.files["README.md"]

    loaded = load_drafter(llama, "me/drafter", budget=8)
    assert loaded.exit_layer == 3
    assert offered(llama, loaded).passes < cold / 2
    with pytest.raises(FileExistsError, match="overwrite"):
        loaded.push_to_hub("me/drafter", token="test")
    loaded.push_to_hub("me/drafter", token="test", overwrite=True)
    assert hub.commits == 2


def test_a_card_that_is_not_utf_8_stays_as_it_is(llama, hub):
    hub.files["README.md"] = card = "Café notes".encode("cp1252")
    load_drafter(llama, budget=2).push_to_hub("me/drafter", token="test")
    assert (sorted(hub.files), hub.files["README.md"]) == (["README.md", "config.json", "drafter.safetensors"], card)


def test_a_models_repository_is_never_overwritten(llama, hub):
    hub.files["config.json"] = llama.config.to_json_string().encode()
    with pytest.raises(FileExistsError, match="holds a model"):
        load_drafter(llama, budget=2).push_to_hub("me/drafter", token="test", overwrite=True)
    assert hub.commits == 0


def test_a_private_upload_never_goes_to_a_public_repository(llama, hub):
    with pytest.raises(ValueError, match="is public"):
        load_drafter(llama, budget=2).push_to_hub("me/drafter", token="test", private=True)
    assert hub.commits == 0


def test_a_published_head_is_found_in_a_folder_of_a_repository(hub, llama, tmp_path):
    network_drafter("dflash", llama).save_pretrained(tmp_path / "dflash")
    torch.save({"embedding_weight": torch.ones(96, 2), "lm_head_weight": torch.ones(96, 2)}, head := io.BytesIO())
    hub.files["merged_markov_local_head.pt"] = head.getvalue()
    options = {"beta": 0, "budget": 4, "cache_dir": tmp_path / "cache"}
    assert load_drafter(llama, tmp_path / "dflash", local_head="me/drafter/small", **options).method == "dels"
    assert list((tmp_path / "cache").rglob("small/merged_markov_local_head.pt"))


def test_pull_requests_need_no_branch(hub, llama):
    drafter = load_drafter(llama, budget=4)
    drafter.push_to_hub("me/drafter", revision="refs/pr/3")
    assert hub.posted[-1].endswith("/commit/refs%2Fpr%2F3")
    drafter.push_to_hub("me/drafter", create_pr=True, overwrite=True)
    assert "create_pr=1" in hub.posted[-1]
    assert not any("/branch/" in path for path in hub.posted)
