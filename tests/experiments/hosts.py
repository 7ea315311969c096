"""A server on 127.0.0.1 that stands in for the Hub, GitHub and any other host of the table."""

import hashlib
import re
import zipfile
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from io import BytesIO
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants

from tq.experiments.fetch import cache, sources


def sha256(content):
    return hashlib.sha256(content).hexdigest()


def zipped(members):
    with zipfile.ZipFile(buffer := BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def aim_hub_at(url, monkeypatch):
    """Do what HF_ENDPOINT does, which the Hub's client reads only when it is imported."""
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(
        constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
    )


class Hosts(ThreadingHTTPServer):
    """It serves a folder in which each file has the path that it has on its real host."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.url = folder, f"http://127.0.0.1:{self.server_port}"
        self.sent = []  # Each download's file name, and the byte that it started from.
        self.tokens = set()  # The Authorization headers that came.
        self.cut = set()  # The next download of each of these file names stops halfway.

    def stock(self, name, downloads, made=()):
        """Serve small contents in place of a data set's downloads, and pin those and what they must make."""
        files = sources.FILES
        for path, content in zip(sources.downloads(name), downloads, strict=False):
            address = urlsplit(cache.address(files[path])).path
            (served := self.folder / unquote(address)[1:]).parent.mkdir(parents=True, exist_ok=True)
            served.write_bytes(content)
            files[path] = files[path]._replace(
                sha256=sha256(content), size=len(content), url=self.url + address
            )
        for path, content in zip(sources.DATA_SETS[name].files, made, strict=False):
            files[path] = files[path]._replace(sha256=sha256(content))

    def file(self, name):
        (path,) = self.folder.rglob(name)
        return path


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        path = self.server.folder / unquote(self.path)[1:]
        if not path.is_file():
            return self.send_error(404)
        whole = path.read_bytes()
        self.server.tokens.add(self.headers.get("Authorization"))
        start = int(re.match(r"bytes=(\d+)", self.headers.get("Range", "bytes=0"))[1])
        self.send_response(206 if start else 200)
        self.send_header("Content-Length", len(whole) - start)
        self.send_header("ETag", f'"{sha256(whole)}"')
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(whole) - 1}/{len(whole)}")
        if revision := re.search(r"/resolve/(\w+)/", self.path):
            self.send_header("X-Repo-Commit", revision[1])
        self.end_headers()
        if self.command == "GET":
            self.server.sent.append((path.name, start))
            end = len(whole) // 2 if path.name in self.server.cut else len(whole)
            self.server.cut.discard(path.name)
            self.wfile.write(whole[start:end])

    do_GET = do_HEAD

    def log_message(self, *arguments):
        pass
