"""A mock of the Hugging Face Hub on loopback, which counts requests and fails when told to."""

import hashlib
import json
import os
import re
import threading
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from unittest import mock
from urllib.parse import parse_qs, unquote, urlsplit

import datasets
import huggingface_hub
from huggingface_hub import constants
from huggingface_hub.utils import _http

from hyper_parallel.models.building import hub as hub_module

SILENCE = "silence"  # as when a firewall drops packets

_API = re.compile(r"/api/(models|datasets)/([^/]+/[^/]+)(?:/(revision|tree|paths-info)/([^/]+)/?(.*))?")
_FILE = re.compile(r"/(?:(datasets)/)?([^/]+/[^/]+)/resolve/([^/]+)/(.+)")


class Request(NamedTuple):
    asker: str
    method: str
    path: str


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests, self.strays, self.repositories = [], [], {}
        self.failure = lambda request: None  # a status, a status and an error code, or SILENCE
        self.is_closing = threading.Event()

    def push(self, name, folder, kind="models", branch="main"):
        """Commit the folder's files, and return the commit."""
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        commit = _digest(repr(sorted(files.items())).encode())
        self.repositories.setdefault((kind, name), {}).update({branch: (commit, files), commit: (commit, files)})
        return commit

    def take_requests(self):
        taken, self.requests = self.requests, []
        return taken


@contextmanager
def running_hub():
    with MockHub() as hub:
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.is_closing.set()
            hub.shutdown()
    assert not hub.strays, "these requests were meant for other hosts"


def environment(url, home, asker="someone"):
    """For a new process. The mock is also its proxy, and refuses to pass anything on."""
    kept = {key: value for key, value in os.environ.items() if not re.search("^HF_|^TRANSFORMERS_|_PROXY$", key, re.I)}
    return kept | {
        "HF_ENDPOINT": url,
        "HF_HOME": str(home),
        "HF_TOKEN": asker,
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_XET": "1",
        "HF_UPDATE_DOWNLOAD_COUNTS": "0",
        "http_proxy": url,
        "https_proxy": url,
        "no_proxy": "127.0.0.1",
    }


@contextmanager
def as_new_process(url, home, asker="someone", offline=False, timeout_s=30):
    """The same for this one, whose libraries have read their variables already. Retries take no time."""
    of_client = {
        "ENDPOINT": url,
        "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_CACHE": str(home / "hub"),
        "HF_HUB_OFFLINE": offline,
        "HF_HUB_ETAG_TIMEOUT": timeout_s,
        "HF_HUB_DOWNLOAD_TIMEOUT": timeout_s,
        "HF_HUB_DISABLE_TELEMETRY": True,
        "HF_HUB_DISABLE_XET": True,
    }
    of_datasets = {
        "HF_ENDPOINT": url,
        "HUB_DATASETS_URL": url + "/datasets/{repo_id}/resolve/{revision}/{path}",
        "HF_DATASETS_CACHE": home / "datasets",
        "DOWNLOADED_DATASETS_PATH": home / "datasets/downloads",
        "HF_HUB_OFFLINE": offline,
        "HF_UPDATE_DOWNLOAD_COUNTS": False,
    }
    with ExitStack() as patches:
        for patch in (
            mock.patch.dict(os.environ, environment(url, home, asker), clear=True),
            mock.patch.multiple(constants, **of_client),
            mock.patch.multiple(datasets.config, **of_datasets),
            mock.patch.object(huggingface_hub.hf_api.api, "endpoint", url),
            mock.patch.object(_http, "time"),
            mock.patch.object(hub_module, "_snapshots", {}),
        ):
            patches.enter_context(patch)
        for forget in (huggingface_hub.close_session, huggingface_hub.HfFileSystem.clear_instance_cache):
            forget()
            patches.callback(forget)
        yield


class _Handler(BaseHTTPRequestHandler):
    def _answer(self):
        hub, path = self.server, urlsplit(self.path).path
        form = parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
        if not self.path.startswith("/"):
            hub.strays.append(self.path)
            return self._send(403)
        request = Request(self.headers.get("Authorization", "").removeprefix("Bearer "), self.command, path)
        hub.requests.append(request)
        if (failure := hub.failure(request)) == SILENCE:
            return hub.is_closing.wait()
        if failure:
            return self._fail(*failure if isinstance(failure, tuple) else (failure,))

        if api := _API.fullmatch(path):
            kind, name, question, revision, file = api.groups()
        elif download := _FILE.fullmatch(path):
            (kind, name, revision, file), question = download.groups(), "file"
        else:
            return self._send(404)
        if (repository := hub.repositories.get((kind or "models", name))) is None:
            return self._fail(404, "RepoNotFound")
        if (found := repository.get(unquote(revision or "main"))) is None:
            return self._fail(404, "RevisionNotFound")
        (commit, files), file = found, unquote(file or "")
        if question == "file":
            return self._send_file(files.get(file), commit)
        if question in (None, "revision"):
            return self._send_json({"id": name, "sha": commit, "siblings": [{"rfilename": each} for each in files]})
        listed = [each for each in files if each in form.get("paths", ()) or (question == "tree" and not file)]
        if question == "tree" and not listed:
            return self._fail(404, "EntryNotFound")
        return self._send_json(
            [{"type": "file", "path": each, "size": len(files[each]), "oid": _digest(files[each])} for each in listed]
        )

    do_GET = do_HEAD = do_POST = do_CONNECT = _answer

    def _send_file(self, content, commit):
        if content is None:
            return self._send(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        headers = {"X-Repo-Commit": commit, "ETag": f'"{_digest(content)}"'}
        if asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            return self._send(206, headers, content[int(asked[1]) : int(asked[2] or len(content)) + 1])
        return self._send(200, headers, content)

    def _send_json(self, value):
        self._send(200, {"Content-Type": "application/json"}, json.dumps(value).encode())

    def _fail(self, status, code=None):
        self._send(status, {"X-Error-Code": code} if code else None)

    def _send(self, status, headers=None, body=b""):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def _digest(content):
    return hashlib.sha1(content).hexdigest()
