"""`data download`, against a server on loopback that holds small stand-ins for the archives."""

import hashlib
import io
import shutil
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
from helpers import write_dataset

from repro.data import download


@pytest.fixture
def server(monkeypatch, tmp_path):
    state = SimpleNamespace(files={}, starts=[], most=10**9, ranges=True)

    def offer(name, members):
        with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
            for member, data in members.items():
                archive.writestr(member, data)
        data = content.getvalue()
        official = download.ARCHIVES[name]
        state.files[f"/{official.path}"] = data
        sizes = {
            "size": len(data),
            "unpacked_size": len(data),
            "sha256": hashlib.sha256(data).hexdigest(),
        }
        monkeypatch.setitem(download.ARCHIVES, name, official._replace(**sizes))

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            start = int(self.headers["Range"][6:-1]) if state.ranges else 0
            state.starts.append(start)
            self.send_response(206 if state.ranges else 200)
            self.send_header("Content-Length", len(state.files[self.path]) - start)
            self.end_headers()
            self.wfile.write(state.files[self.path][start:][: state.most])

        def log_message(self, *_): ...

    source = write_dataset(tmp_path / "source")
    for name in download.ARCHIVES:
        offer(
            name, {f"{name}/{file.name}": file.read_bytes() for file in (source / name).iterdir()}
        )
    with HTTPServer(("127.0.0.1", 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=[0.01]).start()
        mirror = f"http://127.0.0.1:{http.server_port}"
        state.offer = offer
        state.command = f"data download coco --out coco --mirror {mirror}"
        yield state
        http.shutdown()


def test_it_fetches_only_what_is_asked_for_and_missing(server, command, tmp_path):
    assert command(server.command, "--val-only").status == 0
    assert (len(server.starts), (tmp_path / "coco/train2017").exists()) == (2, False)
    for _ in range(2):
        assert command(server.command).status == 0
        assert len(server.starts) == 3
    assert command("data check coco --json").json == command("data check source --json").json
    assert not list(tmp_path.glob("coco/**/*.zip"))


def test_a_broken_connection_is_resumed(server, command):
    server.most = 20_000
    assert command(server.command, "--val-only").status == 0
    assert server.starts == [0, 0, 20_000]


def test_a_server_that_cannot_resume_is_given_up_on_and_then_started_over_with(server, command):
    server.most = 100
    server.ranges = False
    result = command(server.command)
    assert (result.status, "carries on from here" in result.err) == (1, True)
    server.most = 10**9
    assert command(server.command).status == 0


def test_a_wrong_archive_is_not_unpacked(server, command, tmp_path):
    server.files["/zips/val2017.zip"] = server.files["/zips/val2017.zip"][:-1] + b"!"
    result = command(server.command)
    assert result.status == 1
    assert "SHA-256 differs" in result.err
    assert not (tmp_path / "coco/val2017").exists()


def test_an_archive_of_the_users_is_used_and_kept(server, command, tmp_path):
    (tmp_path / "coco").mkdir()
    (tmp_path / "coco/val2017.zip").write_bytes(server.files.pop("/zips/val2017.zip"))
    assert command(server.command).status == 0
    assert (tmp_path / "coco/val2017.zip").exists()
    assert (tmp_path / "coco/val2017/1.png").exists()


def test_a_path_that_leaves_the_folder_is_refused(server, command, tmp_path):
    server.offer("val2017", {"val2017/../../outside.txt": b"x"})
    assert (command(server.command).status, list(tmp_path.rglob("outside.txt"))) == (1, [])


def test_free_space_is_checked_first(server, command, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    result = command(server.command)
    assert (result.status, "GB free" in result.err, server.starts) == (2, True, [])
