"""Checkpoint URLs, through `Checkpoint.open` and through mmengine's loader."""

import base64
import http.server
import io
import os
import selectors
import threading
import traceback
from pathlib import Path

import pytest
import safetensors.torch
import torch
from mmengine.logging import MMLogger
from mmengine.runner import CheckpointLoader

from swin_dense import InputError
from swin_dense.weights import sources
from swin_dense.weights.load import Checkpoint

PAST = "Mon, 01 Jan 2024 00:00:00 GMT"
EARLIER = "Sun, 01 Jan 2023 00:00:00 GMT"


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers["Authorization"]))
        is_redirect = self.path.startswith("/redirect")
        self.send_response_only(302 if is_redirect else self.server.status)
        headers = {"Content-Length": len(self.server.body), "Date": PAST} | self.server.headers
        for name, value in ({"Location": "/model.pth"} if is_redirect else headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(self.server.body)


class CreatesDirectory:
    def __reduce__(self):
        return os.mkdir, ("executed",)


def serialize(content, **options):
    torch.save(content, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def serialize_weight(value, **options):
    return serialize({"weight": torch.tensor([value])}, **options)


def list_cached_files():
    return [path for path in Path("torch").rglob("*.*") if path.suffix != ".lock"]


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.body, server.status, server.headers = serialize_weight(1), 200, {}
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}/model.pth"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(params=["swin_dense", "mmengine"])
def load_weight(request):
    if request.param == "mmengine":
        return lambda url: CheckpointLoader.load_checkpoint(url)["weight"].item()
    return lambda url: Checkpoint.open(url).tensors["weight"].item()


@pytest.fixture
def log(tmp_path):
    MMLogger.get_instance(str(tmp_path), log_file=str(tmp_path / "log.txt"))
    return tmp_path / "log.txt"


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({}, {}),
        ({"ETag": '"1"'}, {"ETag": '"2"'}),
        ({"Last-Modified": EARLIER}, {"Last-Modified": EARLIER.replace("2023", "2022")}),
        ({"Last-Modified": PAST, "ETag": '"1"'}, {"Last-Modified": PAST, "ETag": '"1"'}),
    ],
    ids=["no validator", "etag", "older file", "same second"],
)
def test_changed_file_is_downloaded_again(server, load_weight, before, after):
    server.headers = before
    assert load_weight(server.url) == 1
    server.body, server.headers = serialize_weight(2), after
    assert load_weight(server.url) == 2


@pytest.mark.parametrize("headers", [{"ETag": '"1"'}, {"Last-Modified": EARLIER}])
def test_unchanged_file_is_reused_unless_cached_copy_is_truncated(server, headers):
    server.headers = headers
    file = Checkpoint.open(server.url).file
    inode = file.stat().st_ino
    assert Checkpoint.open(server.url).file.stat().st_ino == inode
    file.write_bytes(server.body[:100])
    assert Checkpoint.open(server.url).file.read_bytes() == server.body


def test_urls_that_differ_in_query_have_separate_cache_entries(server, load_weight):
    server.headers = {"Last-Modified": EARLIER}
    assert load_weight(f"{server.url}?id=1") == 1
    server.body = serialize_weight(2)
    assert load_weight(f"{server.url}?id=2") == 2


def test_cached_copy_is_used_only_if_url_is_unavailable(server, load_weight, log):
    load_weight(server.url)
    server.status = 404
    with pytest.raises(InputError, match="404"):
        load_weight(server.url)
    for server.status in (403, 503):
        assert load_weight(server.url) == 1
    server.shutdown(), server.server_close()
    assert load_weight(server.url) == 1
    assert "Using the cached copy" in log.read_text()
    with pytest.raises(InputError, match=r"--pretrained FILE.*from scratch"):
        load_weight(server.url.replace("model", "other"))


def test_interrupted_update_does_not_return_old_file(server, load_weight):
    load_weight(server.url)
    server.headers = {"Content-Length": 10**6}
    with pytest.raises(InputError, match="closed early"):
        load_weight(server.url)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"", "web page or nothing"),
        (b"<!DOCTYPE html>", "web page or nothing"),
        (b'{"error": "quota exceeded"}', "not a readable checkpoint"),
        (b"version https://git-lfs.github.com/spec/v1", "not a readable checkpoint"),
        (serialize_weight(1)[:-30], "not a readable checkpoint"),
        (serialize({"weight": CreatesDirectory()}), "could run code"),
    ],
    ids=["empty", "html", "json", "lfs pointer", "truncated", "code"],
)
def test_invalid_download_is_not_cached_or_executed(server, load_weight, body, message):
    server.body = body
    with pytest.raises(InputError, match=f"{server.url} .*{message}"):
        load_weight(server.url)
    assert list_cached_files() == [] and not Path("executed").exists()


@pytest.mark.parametrize(
    "body",
    [
        safetensors.torch.save({"weight": torch.tensor([3])}),
        serialize_weight(3, _use_new_zipfile_serialization=False),
    ],
    ids=["safetensors", "legacy"],
)
def test_format_is_detected_without_file_suffix(server, load_weight, body):
    server.body = body
    assert load_weight(server.url.replace("model.pth", "download?id=1")) == 3


def test_credentials_reach_only_the_server(server, load_weight, log, capsys):
    secret = "s3cr3t"
    url = f"{server.url}?token={secret}#{secret}".replace("//", f"//user:{secret}@")
    assert load_weight(url) == load_weight(url.replace("model", "redirect me")) == 1
    authorization = "Basic " + base64.b64encode(f"user:{secret}".encode()).decode()
    assert server.requests == [
        (f"/model.pth?token={secret}", authorization),
        (f"/redirect%20me.pth?token={secret}", authorization),
        ("/model.pth", None),
    ]
    texts = [Checkpoint.open(url).name]
    texts += [f"{path} {path.read_bytes()}" for path in Path("torch").rglob("*.*")]
    for status, body, failing_url in [
        (404, b"", url),
        (403, b"", url.replace("token", "other")),
        (200, b"text", url),
        (200, b"", url.replace("user:", f"user:{secret}/")),
    ]:
        server.status, server.body = status, body
        with pytest.raises(InputError) as raised:
            load_weight(failing_url)
        texts += traceback.format_exception(raised.value)
    assert secret not in "".join([*texts, *capsys.readouterr(), log.read_text()])


def test_mmengine_loader_reads_torch_hub_cache_offline(server):
    Path("torch/hub/checkpoints").mkdir(parents=True)
    Path("torch/hub/checkpoints/model.pth").write_bytes(serialize_weight(5))
    server.status = 503
    assert CheckpointLoader.load_checkpoint(server.url)["weight"] == 5
    with pytest.raises(InputError, match="503"):
        CheckpointLoader.load_checkpoint(f"{server.url}?version=2")


def test_hub_download_accepts_timeout_beyond_range_of_poll(monkeypatch, tmp_path):
    import huggingface_hub

    def download(repository, name):
        with selectors.DefaultSelector() as selector:
            reader, writer = os.pipe()
            os.close(writer)
            selector.register(reader, selectors.EVENT_READ)
            selector.select(huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT)
            os.close(reader)
        return tmp_path / name

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_ETAG_TIMEOUT", 10**9)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert sources._download_from_hub("owner/name").parent == tmp_path
