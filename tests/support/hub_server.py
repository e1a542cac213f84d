"""A stand-in for the Hugging Face hub on loopback, which serves folders as repositories."""

import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

from huggingface_hub import constants


class HubServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos = {}
        self.history = {}  # the files of every revision that was published
        self.gated = set()
        self.requests = []
        self.downloads = []  # names of the files that were sent whole
        self.ranges = []  # the name and the bytes sent, for each range request
        self.listed_sizes = {}  # set a name's size to list it as larger than it is
        self.refuses_ranges = False
        self.status = None  # set it to answer every request with that error
        self.awake = threading.Event()  # clear it to leave requests unanswered
        self.awake.set()

    def publish(self, repo, folder):
        files = [path for path in sorted(folder.rglob("*")) if path.is_file()]
        self.repos[repo] = {p.relative_to(folder).as_posix(): p.read_bytes() for p in files}
        self.history[self.revision(repo)] = self.repos[repo]

    def revision(self, repo):
        return hashlib.sha1(repr(self.repos[repo]).encode()).hexdigest()

    def at(self, repo, ref):
        """The files and the commit of the branch "main", or of the commit that starts so."""
        if ref == "main" and repo in self.repos:
            return self.repos[repo], self.revision(repo)
        commit = next((one for one in self.history if one.startswith(ref)), None)
        return self.history.get(commit), commit

    def stop(self):
        self.awake.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients hang up when they time out; that is not worth a traceback."""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, unquote(urlsplit(self.path).path)
        hub.requests.append(path)
        hub.awake.wait()
        parts = path.removeprefix("/api/models").strip("/").split("/")
        repo, name = "/".join(parts[:2]), "/".join(parts[4:])
        files, revision = hub.at(repo, parts[3] if parts[3:] else "main")
        if hub.status:
            self._send(hub.status)
        elif repo not in hub.repos:
            self._send(401, {"X-Error-Code": "RepoNotFound"})
        elif files is None:
            self._send(404, {"X-Error-Code": "RevisionNotFound"})
        elif path.startswith("/api/models/"):
            siblings = [
                {"rfilename": name, "size": hub.listed_sizes.get(name, len(body))}
                for name, body in files.items()
            ]
            info = {"id": repo, "sha": revision, "siblings": siblings}
            self._send(200, body=json.dumps(info).encode())
        elif repo in hub.gated:
            self._send(401, {"X-Error-Code": "GatedRepo"})
        elif name not in files:
            self._send(404, {"X-Error-Code": "EntryNotFound"})
        else:
            self._send_file(name, files[name], revision)

    do_HEAD = do_GET

    def _send_file(self, name, body, revision):
        headers = {
            "X-Repo-Commit": revision,
            "ETag": f'"{hashlib.sha256(body).hexdigest()}"',
        }
        if span := self.headers.get("Range"):
            if self.server.refuses_ranges:
                self._send(416)
                return
            first, last = span.removeprefix("bytes=").split("-")
            part = body[int(first) : int(last) + 1 if last else None]
            self.server.ranges.append((name, len(part)))
            self._send(206, headers, part)
            return
        if self.command == "GET":
            self.server.downloads.append(name)
        self._send(200, headers, body)

    def _send(self, status, headers=None, body=b""):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@contextmanager
def serve_hub(monkeypatch, home):
    """Points this process and its children at a new server, with empty caches under `home`."""
    hub = HubServer()
    threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
    for name, value in {
        "HF_ENDPOINT": hub.url,
        "HF_HOME": home / "huggingface",
        "HF_HUB_CACHE": home / "huggingface" / "hub",
        "HF_HUB_OFFLINE": 0,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": 1,
        "HF_HUB_DISABLE_TELEMETRY": 1,
        "VISCHAT_CACHE": home / "vischat",
        "VISCHAT_MODEL": "",
        "no_proxy": "127.0.0.1",
    }.items():
        monkeypatch.setenv(name, str(value))
    # huggingface_hub reads its variables once, on import.
    for name, value in {
        "ENDPOINT": hub.url,
        "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(home / "huggingface" / "hub"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }.items():
        monkeypatch.setattr(constants, name, value)
    try:
        yield hub
    finally:
        hub.stop()
