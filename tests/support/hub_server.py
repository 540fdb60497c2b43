"""A Hub on loopback that, like the real one, sends weights from another host by signed URLs."""

import json
import re
from urllib.parse import quote

from tests.support.file_server import FileServer, Response, file_response

COMMIT = "1" * 40


class _Cdn(FileServer):
    signature = "first-secret-signature"

    def respond(self, request):
        if request.query != f"Signature={self.signature}":
            return Response(403, body=request.query.encode())
        commit, name = request.path[1:].split("/", 1)
        return file_response(self.folder[commit] / name, request.range)


class HubServer(FileServer):
    """It has one repository, `org/model`."""

    def __init__(self, folder):
        super().__init__(folder)
        self.commits, self.refs = {COMMIT: folder}, {"main": COMMIT}
        self.gate_token = None
        self.cdn = _Cdn(self.commits)
        self.options = {"storage_options": {"endpoint": self.url}}

    def __enter__(self):
        self.cdn.__enter__()
        return super().__enter__()

    def __exit__(self, *_):
        self.cdn.__exit__()
        super().__exit__()

    def respond(self, request):
        listing = re.fullmatch(r"/api/models/org/model/revision/(.+)", request.path)
        file = re.fullmatch(r"/org/model/resolve/(refs/pr/\d+|[^/]+)/(.+)", request.path)
        if not (listing or file):
            return Response(401, {"X-Error-Code": "RepoNotFound"})
        if self.gate_token and request.headers["Authorization"] != f"Bearer {self.gate_token}":
            return Response(401, {"X-Error-Code": "GatedRepo"})
        revision = (listing or file)[1]
        if (commit := self.refs.get(revision, revision)) not in self.commits:
            return Response(404, {"X-Error-Code": "RevisionNotFound"})
        folder = self.commits[commit]
        if listing:
            paths = [path.relative_to(folder) for path in folder.rglob("*") if path.is_file()]
            about = {"sha": commit, "siblings": [{"rfilename": p.as_posix()} for p in paths]}
            return Response(200, body=json.dumps(about).encode())
        path, headers = folder / file[2], {"X-Repo-Commit": commit}
        if not path.is_file():
            return Response(404, headers | {"X-Error-Code": "EntryNotFound"})
        if path.suffix in (".safetensors", ".bin"):
            target = f"{self.cdn.url}/{commit}/{quote(file[2])}?Signature={self.cdn.signature}"
            return Response(
                302, headers | {"Location": target, "X-Linked-Size": path.stat().st_size}
            )
        response = file_response(path, request.range)
        response.headers |= headers
        return response
