"""Emulators of Azure Blob Storage and Google Cloud Storage, on loopback.

Each has `options`, the `storage_options` that reach it, and the methods of `S3Server`.
"""

import base64
import functools
import itertools
import json
import os
import shutil
import socket
import subprocess
import threading
import time
import urllib.request
from http.server import ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit

import pytest

from tests.support.s3_server import free_port

ACCOUNT, ACCOUNT_KEY = "tester", base64.b64encode(b"test-account-key").decode()


class _Emulator:
    _numbers = itertools.count()

    def new_bucket(self):
        name = f"bucket-{next(self._numbers)}"
        self._create(name)
        return name

    def upload(self, folder, prefix="model"):
        """Return the URL of a new bucket's copy of `folder`."""
        bucket = self.new_bucket()
        for path in Path(folder).iterdir():
            if path.is_file():
                self.put(bucket, f"{prefix}/{path.name}", path.read_bytes())
        return f"{self.scheme}://{bucket}/{prefix}"


class Azurite(_Emulator):
    """Microsoft's own emulator. With `authority`, a `trustme.CA`, it serves TLS and takes OAuth."""

    scheme = "az"

    def __init__(self, folder, authority=None):
        self._folder, self._authority = Path(folder), authority
        self.port = free_port()
        self.url = f"{'https' if authority else 'http'}://127.0.0.1:{self.port}"
        self.options = self.options_through(self.url)

    @staticmethod
    def options_through(url):
        """The options that reach it by way of a proxy."""
        settings = f"AccountName={ACCOUNT};AccountKey={ACCOUNT_KEY};BlobEndpoint={url}/{ACCOUNT}"
        return {"connection_string": settings}

    def __enter__(self):
        if not shutil.which("azurite-blob"):
            stop = pytest.fail if os.environ.get("LAYERFEED_REQUIRE_EMULATORS") else pytest.skip
            stop("Azurite is not on PATH. Install it with: npm install -g azurite")
        command = ["azurite-blob", "--blobHost", "127.0.0.1", "--blobPort", str(self.port)]
        command += ["--disableTelemetry", "--skipApiVersionCheck", "--inMemoryPersistence"]
        trust = {}
        if self._authority:
            pem, bundle = self._folder / "server.pem", self._folder / "ca.pem"
            self._authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
                pem
            )
            self._authority.cert_pem.write_to_path(bundle)
            command += ["--cert", str(pem), "--key", str(pem), "--oauth", "basic"]
            trust = {"connection_verify": str(bundle)}
        settings = os.environ | {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{ACCOUNT_KEY}"}
        self.process = subprocess.Popen(
            command, env=settings, cwd=self._folder, stdout=subprocess.DEVNULL
        )
        from azure.storage.blob import BlobServiceClient

        self.client = BlobServiceClient.from_connection_string(*self.options.values(), **trust)
        while self.process.poll() is None:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                    return self
            time.sleep(0.1)
        raise RuntimeError("Azurite did not start.")

    def __exit__(self, *_):
        self.client.close()
        self.process.kill()
        self.process.wait()

    def put(self, bucket, key, data):
        self.client.get_blob_client(bucket, key).upload_blob(data, overwrite=True)

    def _create(self, name):
        self.client.create_container(name)


class GcsEmulator(_Emulator):
    """gcp-storage-emulator, with what it lacks of the real service.

    A read of a replaced generation gets 404. If `token` is set, a request without it gets 401.
    Without `may_list`, a listing gets 403, and so does a request for a missing object. `fault` may
    return a status with which to refuse a request, and `requests` has each one's method and target.
    """

    scheme = "gs"

    def __init__(self):
        from gcp_storage_emulator.server import RequestHandler
        from gcp_storage_emulator.storage import Storage

        class Resumable(Storage):
            """It skips the bytes of an upload that it has, even after the upload's end."""

            def add_to_resumable_upload(self, file_id, content, total_size, expected_start):
                held = lengths.get(file_id, 0)
                new = content[max(0, held - expected_start) :]
                start = max(held, expected_start)
                whole = super().add_to_resumable_upload(file_id, new, total_size, start)
                lengths[file_id] = held + len(new)
                return whole

            def create_file(self, bucket_name, file_name, content, file_obj, file_id=None):
                super().create_file(bucket_name, file_name, content, file_obj)

        self.reset()
        lengths = {}
        self._storage = Resumable(use_memory_fs=True)
        one_at_a_time, emulator = threading.Lock(), self

        class Handler(RequestHandler):
            def serve(self):
                with one_at_a_time:
                    emulator.requests.append((self.command, self.path))
                    if status := emulator.fault(self) or emulator._refusal(self):
                        self.rfile.read(int(self.headers.get("Content-Length", 0)))
                        body = json.dumps({"error": {"code": status, "message": "Refused"}})
                        self.send_response(status)
                        self.send_header("Content-Length", str(len(body)))
                        self.end_headers()
                        self.wfile.write(body.encode())
                    else:
                        getattr(RequestHandler, f"do_{self.command}")(self)

            do_GET = do_POST = do_PUT = do_DELETE = do_PATCH = serve

        class Server(ThreadingHTTPServer):
            request_queue_size = 128

            def handle_error(self, *_):
                pass

        self._server = Server(("127.0.0.1", 0), functools.partial(Handler, self._storage))
        self.port = self._server.server_port
        self.url = f"http://127.0.0.1:{self.port}"
        self.options = self.options_through(self.url)

    @staticmethod
    def options_through(url):
        """The options that reach it by way of a proxy."""
        return {"endpoint_url": url, "token": "anon", "project": "test"}

    def reset(self):
        self.token, self.may_list, self.requests = None, True, []
        self.fault = lambda request: None

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()

    def put(self, bucket, key, data):
        target = f"upload/storage/v1/b/{bucket}/o?uploadType=media&name={quote(key, safe='')}"
        if data:
            self._post(target, data, "application/octet-stream")
        else:  # The emulator fails on an empty body.
            parts = f"--a\n\n{json.dumps({'name': key})}\n--a\n\n\n--a--".encode()
            self._post(
                target.replace("=media", "=multipart"), parts, "multipart/related; boundary=a"
            )

    def _create(self, name):
        self._post("storage/v1/b", json.dumps({"name": name}).encode(), "application/json")

    def _post(self, target, data, kind):
        headers = {"Content-Type": kind, "Authorization": f"Bearer {self.token}"}
        urllib.request.urlopen(
            urllib.request.Request(f"{self.url}/{target}", data, headers)
        ).close()

    def _refusal(self, request):
        if self.token and request.headers["Authorization"] != f"Bearer {self.token}":
            return 401
        url = urlsplit(request.path)
        bucket, has_objects, key = url.path.partition("/b/")[2].partition("/o")
        if request.command != "GET" or not has_objects:
            return None
        found = self._storage.objects.get(bucket, {}).get(unquote(key[1:]))
        pinned = parse_qs(url.query).get("generation")
        if found and pinned in (None, [found["generation"]]):
            return None
        return 403 if not self.may_list else 404 if found else None
