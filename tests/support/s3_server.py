"""A real S3 server on loopback: MinIO if it is on PATH, otherwise moto's."""

import itertools
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

KEY, SECRET = "test-access-key", "test-secret-key"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class S3Server:
    """With `authority`, a `trustme.CA`, MinIO serves TLS, and `bundle` is the file to trust."""

    def __init__(self, folder, authority=None):
        self.port = free_port()
        self.url = f"{'https' if authority else 'http'}://127.0.0.1:{self.port}"
        self.bundle = None
        if authority:
            certificates = Path(folder) / "certs"
            certificates.mkdir()
            issued = authority.issue_cert("127.0.0.1")
            issued.cert_chain_pems[0].write_to_path(certificates / "public.crt")
            issued.private_key_pem.write_to_path(certificates / "private.key")
            self.bundle = str(Path(folder) / "ca.pem")
            authority.cert_pem.write_to_path(self.bundle)
        self.is_minio = shutil.which("minio") is not None
        self._folder = Path(folder)
        self._numbers = itertools.count()

    def __enter__(self):
        import botocore.config
        import botocore.session

        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(self.port)]
        if self.is_minio:
            command = ["minio", "server", "--quiet", "--address", f"127.0.0.1:{self.port}"]
            command += ["--certs-dir", str(self._folder / "certs"), str(self._folder / "data")]
        settings = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET}
        settings |= {"MINIO_BROWSER": "off", "MINIO_UPDATE": "off"}
        self.process = subprocess.Popen(
            command, env=os.environ | settings, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        self.client = botocore.session.Session().create_client(
            "s3",
            "us-east-1",
            endpoint_url=self.url,
            verify=self.bundle,
            aws_access_key_id=KEY,
            aws_secret_access_key=SECRET,
            config=botocore.config.Config(retries={"total_max_attempts": 1}),
        )
        deadline = time.monotonic() + 60
        while True:
            try:
                self.client.list_buckets()
                return self
            except Exception:
                if time.monotonic() > deadline or self.process.poll() is not None:
                    self.__exit__()
                    raise
                time.sleep(0.1)

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def new_bucket(self, name=None):
        name = name or f"bucket-{next(self._numbers)}"
        self.client.create_bucket(Bucket=name)
        return name

    def put(self, bucket, key, data):
        self.client.put_object(Bucket=bucket, Key=key, Body=data)

    def upload(self, folder, prefix="model", bucket=None):
        """Return the URL of a new bucket's copy of `folder`."""
        bucket = self.new_bucket(bucket)
        for path in Path(folder).iterdir():
            if path.is_file():
                with path.open("rb") as file:
                    self.put(bucket, f"{prefix}/{path.name}", file)
        return f"s3://{bucket}/{prefix}"
