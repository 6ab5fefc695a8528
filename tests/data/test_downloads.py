import functools
import hashlib
import http.server
import threading

import pytest

from fastcl.data import DataError, downloads
from fastcl.data.downloads import Download, locate


@pytest.fixture
def served(tmp_path, monkeypatch):
    """Makes the data set "toy" one file on a server of our own, and gives that file."""
    (folder := tmp_path / "server").mkdir()
    (folder / "toy.bin").write_bytes(b"content")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        url = f"http://127.0.0.1:{server.server_port}/toy.bin"
        checksum = f"md5:{hashlib.md5(b'content').hexdigest()}"
        monkeypatch.setattr(downloads, "DOWNLOADS", {"toy": [Download(url, checksum)]})
        monkeypatch.setenv("FASTCL_DATA", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield folder / "toy.bin"
        server.shutdown()


def test_downloads_once_into_the_cache(served, tmp_path):
    assert locate("toy", ["toy.bin"], None) == tmp_path / "cache/toy.bin"
    served.unlink()
    assert locate("toy", ["toy.bin"], None).read_bytes() == b"content"


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "HTTPError"), (b"other", "checksum is wrong")]
)
def test_failure_names_the_file_and_its_place(served, tmp_path, content, cause):
    served.write_bytes(content) if content else served.unlink()
    with pytest.raises(DataError, match=f"{cause}.*; put toy.bin in {tmp_path / 'cache'}"):
        locate("toy", ["toy.bin"], None)
    assert list(tmp_path.glob("cache/*")) == []


def test_finds_the_users_copy_up_to_two_folders_down(served, tmp_path):
    (own := tmp_path / "data/sets/toy/toy.bin").parent.mkdir(parents=True)
    own.write_bytes(b"own")
    for given in (own, *own.parents[:3]):
        assert locate("toy", ["toy.bin"], given) == own
    with pytest.raises(DataError, match="absent: no such file or folder"):
        locate("toy", ["toy.bin"], tmp_path / "absent")
