"""A Hub on loopback with one bucket, `org/bucket`, that can be written to.

The real hf_xet stores the content, in a folder that stands in for the Hub's storage service.
"""

import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_may_write"
_ROUTE = re.compile(r"(?:/api)?/buckets/org/bucket/([\w-]+)/?(.*)")


class HubBucketServer(ThreadingHTTPServer):
    """`files` has the hash and the content of each path, and `calls` the route of each request."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.port = self.server_port
        self.url = f"http://127.0.0.1:{self.port}"
        self.storage = f"local://{folder}"
        self.files, self.calls = {}, []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def describe(self, paths):
        found = ((path, *self.files[path]) for path in paths if path in self.files)
        return [
            {"type": "file", "path": path, "size": len(content), "xetHash": xet_hash}
            for path, xet_hash, content in found
        ]

    def apply(self, operation):
        import hf_xet

        if operation["type"] == "deleteFile":
            self.files.pop(operation["path"], None)
            return
        group = hf_xet.XetSession().new_download_stream_group(endpoint=self.storage)
        content = b"".join(group.download_stream(hf_xet.XetFileInfo(operation["xetHash"])))
        self.files[operation["path"]] = (operation["xetHash"], content)


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        route = _ROUTE.fullmatch(unquote(urlsplit(self.path).path))
        if not route or self.headers["Authorization"] != f"Bearer {TOKEN}":
            self.reply(401, {"error": "Invalid username or password."})
            return
        hub, (call, path) = self.server, route.groups()
        hub.calls.append(call)
        if call == "xet-write-token":
            headers = {"X-Xet-Cas-Url": hub.storage, "X-Xet-Access-Token": "xet"}
            headers["X-Xet-Token-Expiration"] = 2**33
            self.reply(200, {"casUrl": hub.storage, "accessToken": "xet", "exp": 2**33}, headers)
        elif call == "tree":
            found = hub.describe(name for name in [*hub.files] if name.startswith(path))
            if found or not path:
                self.reply(200, found)
            else:
                self.reply(404, {}, {"X-Error-Code": "EntryNotFound"})
        elif call == "paths-info":
            self.reply(200, hub.describe(json.loads(body)["paths"]))
        elif call == "batch":
            for line in body.splitlines():
                hub.apply(json.loads(line))
            self.reply(200, {"failed": []})
        elif path in hub.files:
            _, content = hub.files[path]
            first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            headers = {"Content-Range": f"bytes {first}-{last}/{len(content)}"}
            self.reply(206, content[first : last + 1], headers)
        else:
            self.reply(404, {}, {"X-Error-Code": "EntryNotFound"})

    do_POST = do_GET

    def reply(self, status, content, headers=None):
        body = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        ending = {"Content-Length": len(body), "Connection": "close"}
        for name, value in (ending | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass
