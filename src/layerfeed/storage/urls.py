"""Taking URLs apart, and showing them without their secrets."""

import re
from urllib.parse import urlsplit

from layerfeed.common.errors import OptionError

# A password may hold any character. A port is not one, and `hf://name@revision` has no user.
_PASSWORD = r"[^/\s:\[]*:(?!:|\d+(?:[/?]|$))\S*@"
_CREDENTIALS = re.compile(rf"(?<=://){_PASSWORD}|(?<=http://)[^/\s]*@|(?<=https://)[^/\s]*@")
_QUERY = re.compile(r"(://[^\s?]*)\?[^\s'\"]*")
# A `Path` leaves one of the two slashes.
_S3_KEYS = re.compile(r"(?:^|::)s3a?://?(?!arn:|/)[^/:@]*(?::(?!:).*)?@", re.IGNORECASE)
_SERVICE_OF_ALIAS = {"s3a": "s3", "gcs": "gs", "abfs": "az", "abfss": "az", "local": "file"}


def service_of(url: str) -> str:
    """One name for all the schemes of a service. A path or a Hub name counts as a file."""
    scheme, is_url, _ = url.lower().partition("://")
    return _SERVICE_OF_ALIAS.get(scheme, scheme) if is_url else "file"


def redact(text: str) -> str:
    """Drop the password and the query string, where signatures live, from each URL in `text`."""
    return _QUERY.sub(r"\1", _CREDENTIALS.sub("", text))


def password_in(url: str) -> str | None:
    """The "user:password@" that a URL begins with, even if it is not percent-encoded."""
    found = re.match(rf"\w+://({_PASSWORD})", url)
    return found and found[1]


def refuse_s3_keys(url: str) -> None:
    """botocore would take keys in a URL for the bucket's name, and print them."""
    if _S3_KEYS.search(url):
        raise OptionError(
            "An S3 URL cannot hold a key or a password. Write s3://BUCKET/PATH, and give the keys "
            "in storage_options, or in the environment as AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY."
        )


def origin(url: str) -> tuple[str, str, int]:
    """The scheme, host and port, which together decide who may see credentials."""
    parts = urlsplit(url)
    default_port = 443 if parts.scheme == "https" else 80
    return parts.scheme, parts.hostname or "", parts.port or default_port


def join(url: str, subfolder: str) -> str:
    """The URL of a subfolder. In a chained URL the first link holds the path."""
    if not subfolder:
        return url
    if url.startswith("s3://arn:"):  # Its empty fields look like a chain.
        return f"{url.removesuffix('/')}/{subfolder}"
    mark = "?" if url.startswith(("http://", "https://")) else "::"
    path, separator, rest = url.partition(mark)
    return f"{path.removesuffix('/')}/{subfolder}{separator}{rest}"
