import hashlib
import http.server
import io
import threading
import zipfile

import pytest

from swin_dense.datasets.download import PUBLIC_DATASETS, Archive, PublicDataset


def zipped(*names):
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as bundle:
        for name in names:
            bundle.writestr(name, name * 500)
    return content.getvalue()


@pytest.fixture
def serve(monkeypatch):
    """Offers an archive as the dataset "ade20k". Returns where each request started."""
    servers = []

    def start(content, md5=None, cut_first=False, ranges=True):
        starts = []

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                starts.append(int(self.headers.get("Range", "bytes=0-")[6:-1]))
                body = content[starts[-1] :] if ranges else content
                self.send_response(206 if len(body) < len(content) else 200)
                self.send_header("Content-Length", str(len(body)))
                self.end_headers()
                self.wfile.write(body[:1000] if cut_first and len(starts) == 1 else body)

        servers.append(http.server.HTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=servers[-1].serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{servers[-1].server_port}/set.zip"
        archive = Archive(url, md5 or hashlib.md5(content).hexdigest(), "set")
        monkeypatch.setitem(PUBLIC_DATASETS, "ade20k", PublicDataset("data", (archive,)))
        return starts

    yield start
    for server in servers:
        server.shutdown()


@pytest.mark.parametrize("ranges", [True, False])
def test_download_resumes_after_interruption(serve, cli, tmp_path, ranges):
    starts = serve(zipped("set/a.txt", "set/b/c.txt"), cut_first=True, ranges=ranges)
    assert "again to continue" in cli("download", "ade20k", status=2)
    cli("download", "ade20k")
    cli("download", "ade20k")
    assert starts == [0, 1000]
    assert (tmp_path / "data/set/b/c.txt").read_text() == "set/b/c.txt" * 500
    assert [path.name for path in (tmp_path / "data").iterdir()] == ["set"]


def test_download_discards_archive_with_wrong_checksum(serve, cli, tmp_path):
    serve(zipped("set/a.txt"), md5="0" * 32)
    assert "damaged" in cli("download", "ade20k", status=2)
    assert not list((tmp_path / "data").iterdir())


@pytest.mark.parametrize("name", ["../out.txt", "set/../../out.txt", "other/out.txt"])
def test_download_rejects_members_outside_directory(serve, cli, tmp_path, name):
    serve(zipped("set/a.txt", name))
    assert "outside" in cli("download", "ade20k", status=2)
    assert not list(tmp_path.rglob("*.txt"))
