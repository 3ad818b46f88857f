"""`fairad.download`, against an HTTP server on the loopback interface."""

import hashlib
import io
import tarfile
import threading
from functools import partial
from http import HTTPStatus
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import fairad
from helpers import run_cli

ARCHIVE_NAME = "archive.tar.xz"
TRUNCATION_FLAG_NAME = "truncate_responses"
RESPONSE_SIZE_LOG_NAME = "last_response_size"
TRUNCATED_SIZE = 50


class RangeRequestHandler(SimpleHTTPRequestHandler):
    """Serves byte ranges, and rejects Python's default User-Agent like MVTec's server.

    Responses are truncated while the file `TRUNCATION_FLAG_NAME` exists.
    """

    def do_GET(self):
        file = Path(self.directory, self.path.removeprefix("/"))
        if not file.exists():
            self.send_error(HTTPStatus.NOT_FOUND)
            return
        if "Python" in self.headers["User-Agent"]:
            self.send_error(HTTPStatus.FORBIDDEN)
            return
        offset = int(self.headers.get("Range", "bytes=0-").removeprefix("bytes=").removesuffix("-"))
        content = file.read_bytes()[offset:]
        Path(self.directory, RESPONSE_SIZE_LOG_NAME).write_text(str(len(content)))
        self.send_response(HTTPStatus.PARTIAL_CONTENT if offset else HTTPStatus.OK)
        self.send_header("Content-Length", len(content))
        self.end_headers()
        is_truncated = Path(self.directory, TRUNCATION_FLAG_NAME).exists()
        self.wfile.write(content[:TRUNCATED_SIZE] if is_truncated else content)


@pytest.fixture
def serve_archive(tmp_path, monkeypatch):
    """A function that serves an archive with the given member names, and returns its `url` and `sha256`."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    server = ThreadingHTTPServer(("127.0.0.1", 0), partial(RangeRequestHandler, directory=tmp_path))
    threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()

    def write_archive(*member_names):
        with tarfile.open(tmp_path / ARCHIVE_NAME, "w:xz") as archive:
            for name in member_names:
                member = tarfile.TarInfo(name)
                member.size = len(b"data")
                archive.addfile(member, io.BytesIO(b"data"))
        sha256 = hashlib.sha256((tmp_path / ARCHIVE_NAME).read_bytes()).hexdigest()
        return {"url": f"http://127.0.0.1:{server.server_port}/{ARCHIVE_NAME}", "sha256": sha256}

    yield write_archive
    server.shutdown()
    server.server_close()


def test_download_extracts_requested_category_and_prints_license(serve_archive, tmp_path):
    source = serve_archive("bottle/train/good/0.png", "cable/train/good/0.png")
    source_options = ["--url", source["url"], "--sha256", source["sha256"]]
    process = run_cli("download", "mvtec", "--category", "bottle", "--out", "out", *source_options)
    assert process.returncode == 0
    assert "CC BY-NC-SA 4.0" in process.stdout
    assert [entry.name for entry in (tmp_path / "out").iterdir()] == ["bottle"]
    assert (tmp_path / "out/bottle/train/good/0.png").read_bytes() == b"data"


@pytest.mark.parametrize(
    ("member_name", "get_overrides", "message"),
    [
        ("bottle/1.png", lambda source: {"sha256": "0" * 64}, "incomplete or altered"),
        ("bottle/1.png", lambda source: {"url": source["url"] + ".missing"}, "404"),
        ("bottle/../../../escaped", lambda source: {}, "unsafe"),
    ],
)
def test_download_leaves_no_files_after_invalid_archive(serve_archive, tmp_path, member_name, get_overrides, message):
    source = serve_archive("bottle/0.png", member_name)
    source |= get_overrides(source)
    with pytest.raises(fairad.RunError, match=message):
        fairad.download(out="out", categories="bottle", **source)
    assert list((tmp_path / "out").iterdir()) == []


def test_download_resumes_after_interruption(serve_archive, tmp_path):
    source = serve_archive("bottle/0.png")
    (tmp_path / TRUNCATION_FLAG_NAME).touch()
    with pytest.raises(fairad.RunError, match="the same command resumes"):
        fairad.download(out="out", categories="bottle", **source)
    (tmp_path / TRUNCATION_FLAG_NAME).unlink()
    output_directory = fairad.download(out="out", categories="bottle", **source)
    assert (output_directory / "bottle/0.png").read_bytes() == b"data"
    remaining_size = (tmp_path / ARCHIVE_NAME).stat().st_size - TRUNCATED_SIZE
    assert int((tmp_path / RESPONSE_SIZE_LOG_NAME).read_text()) == remaining_size


def test_download_extracts_and_keeps_local_archive(serve_archive, tmp_path):
    sha256 = serve_archive("bottle/0.png")["sha256"]
    fairad.download(out="out", categories="bottle", archive=ARCHIVE_NAME, sha256=sha256)
    with pytest.raises(fairad.RunError, match="incomplete or altered"):
        fairad.download(out="other", categories="bottle", archive=ARCHIVE_NAME)
    assert (tmp_path / "out/bottle/0.png").exists()
    assert (tmp_path / ARCHIVE_NAME).exists()
    assert not (tmp_path / RESPONSE_SIZE_LOG_NAME).exists()
