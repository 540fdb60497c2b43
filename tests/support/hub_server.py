"""A Hub on loopback that, like the real one, sends weights from another host by signed URLs."""

import hashlib
import json
import re
from urllib.parse import parse_qsl, quote, urlencode

from tests.support.file_server import FileServer, Response, file_response

COMMIT = "1" * 40
FILES_PER_PAGE = 2


def xet_hash(data):
    """Not Xet's own function, but like it another hash than SHA-256."""
    return hashlib.blake2s(data).hexdigest()


class _Cdn(FileServer):
    signature = "first-secret-signature"

    def __init__(self, commits):
        super().__init__(commits)
        self.by_hash = {}

    def respond(self, request):
        if request.query != f"Signature={self.signature}":
            return Response(403, body=request.query.encode())
        commit, name = request.path[1:].split("/", 1)
        if commit not in self.by_hash:
            return file_response(self.folder[commit] / name, request.range)
        data, wanted = self.by_hash[commit], request.range
        if wanted is None:
            return Response(200, body=data)
        said = f"bytes {wanted.start}-{wanted.stop - 1}/{len(data)}"
        return Response(206, {"Content-Range": said}, data[wanted.start : wanted.stop])


class HubServer(FileServer):
    """It has one repository, `org/model`, and serves each folder in `buckets` as a bucket."""

    def __init__(self, folder):
        super().__init__(folder)
        self.commits, self.refs = {COMMIT: folder}, {"main": COMMIT}
        self.gate_token = None
        self.buckets = {}
        self.cdn = _Cdn(self.commits)
        self.options = {"storage_options": {"endpoint": self.url}}

    def __enter__(self):
        self.cdn.__enter__()
        return super().__enter__()

    def __exit__(self, *_):
        self.cdn.__exit__()
        super().__exit__()

    def respond(self, request):
        if bucket := re.fullmatch(r"(?:/api)?/buckets/([^/]+/[^/]+)/(\w+)/?(.*)", request.path):
            return self._respond_for_bucket(request, *bucket.groups())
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
        data = path.read_bytes()
        if path.suffix in (".safetensors", ".bin"):
            target = f"{self.cdn.url}/{commit}/{quote(file[2])}?Signature={self.cdn.signature}"
            headers["X-Linked-Etag"] = f'"{hashlib.sha256(data).hexdigest()}"'
            headers |= {"X-Linked-Size": len(data), "X-Xet-Hash": xet_hash(data)}
            return Response(302, headers | {"Location": target})
        response = file_response(path, request.range)
        id_in_git = hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()
        response.headers |= headers | {"ETag": f'"{id_in_git}"'}
        return response

    def _respond_for_bucket(self, request, bucket, route, name):
        is_let_in = request.headers["Authorization"] == f"Bearer {self.gate_token}"
        if self.gate_token and not is_let_in:
            return Response(401)
        if bucket not in self.buckets:
            return Response(404, {"X-Error-Code": "RepoNotFound"})
        folder = self.buckets[bucket]
        if route == "tree":
            return self._list_bucket(request, folder, name)
        if route != "resolve" or not (folder / name).is_file():
            return Response(404, {"X-Error-Code": "EntryNotFound"})
        data = (folder / name).read_bytes()
        self.cdn.by_hash[xet_hash(data)] = data
        target = f"{self.cdn.url}/{xet_hash(data)}/{quote(name)}?Signature={self.cdn.signature}"
        headers = {"Location": target, "X-Linked-Size": len(data), "X-Xet-Hash": xet_hash(data)}
        return Response(302, headers | {"X-Xet-Refresh-Route": f"{self.url}/xet-read-token"})

    def _list_bucket(self, request, folder, prefix):
        paths = {p.relative_to(folder).as_posix(): p for p in folder.rglob("*") if p.is_file()}
        names = sorted(name for name in paths if name.startswith(prefix))
        query = dict(parse_qsl(request.query))
        if query.get("recursive") == "false":
            names = [name for name in names if "/" not in name[len(prefix) + 1 :]]
        start = int(query.get("cursor", 0))
        stop = start + FILES_PER_PAGE
        page = {name: paths[name].read_bytes() for name in names[start:stop]}
        items = [
            {"type": "file", "path": name, "size": len(data), "xetHash": xet_hash(data)}
            for name, data in page.items()
        ]
        next_page = f"{self.url}{quote(request.path)}?{urlencode(query | {'cursor': stop})}"
        more = f'<{next_page}>; rel="next"'
        headers = {"Link": more} if stop < len(names) else {}
        return Response(200, headers, json.dumps(items).encode())
