"""The private and undocumented names of s3fs, botocore and fsspec that the stores lean on.

If one of these fails after an upgrade, its message names the file of ours that must follow.
"""

import asyncio
import gc
import shutil

import aiohttp
import fsspec
import pytest
import s3fs

from layerfeed import LayerfeedError
from layerfeed.storage.backends.fsspec import close_file_system
from layerfeed.storage.destination import Destination
from layerfeed.storage.network.library_errors import NETWORK_ERRORS


def with_s3_client(look, **options):
    """What `look` finds in an s3fs file system and its botocore client. No request is made."""

    async def main():
        files = s3fs.S3FileSystem(asynchronous=True, skip_instance_cache=True, **options)
        client = await files.set_session()
        try:
            return look(files, client)
        except (AttributeError, TypeError) as error:
            pytest.fail(f"storage/backends/clouds/s3_api.py uses what is gone: {error}")
        finally:
            await client.close()

    return asyncio.run(main())


def test_s3fs_gives_the_extra_arguments_that_suit_each_call():
    def extras(files, client):
        calls = (client.get_object, client.list_objects_v2)
        return [files._get_s3_method_kwargs(call, files.req_kw) for call in calls]

    options = {"requester_pays": True, "s3_additional_kwargs": {"SSECustomerAlgorithm": "AES256"}}
    payer = {"RequestPayer": "requester"}
    expected = [payer | {"SSECustomerAlgorithm": "AES256"}, payer]
    assert with_s3_client(extras, **options) == expected, (
        "storage/backends/clouds/s3_api.py relies on this"
    )


def test_botocore_shows_whether_it_found_credentials(monkeypatch):
    def has_credentials(_, client):
        return client._request_signer._credentials is not None

    assert with_s3_client(has_credentials), (
        "storage/backends/clouds/s3_api.py would always be anonymous"
    )
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    assert not with_s3_client(has_credentials), (
        "storage/backends/clouds/s3_api.py would never be anonymous"
    )


def test_the_finalizer_of_s3fs_can_be_found_and_closes_its_connections(s3):
    def open_sessions():
        sessions = (each for each in gc.get_objects() if type(each) is aiohttp.ClientSession)
        return {session for session in sessions if not session.closed}

    bucket = s3.new_bucket()
    others = open_sessions()
    files = s3fs.S3FileSystem(skip_instance_cache=True)
    files.ls(bucket)
    (session,) = open_sessions() - others
    close_file_system(files)
    assert session.closed, "close_file_system in storage/backends/fsspec.py no longer closes s3fs"


def test_an_upload_that_fails_is_not_published_when_its_file_is_collected(s3, monkeypatch):
    def pieces():
        yield b"the first half"
        raise OSError("the source is gone")

    unraisable = []
    monkeypatch.setattr("sys.unraisablehook", unraisable.append)
    dest = Destination(f"s3://{s3.new_bucket()}/copy", {})
    try:
        with pytest.raises(LayerfeedError, match="the source is gone"):
            dest.write("part", pieces())
        gc.collect()
        published = dest.find("part")
    finally:
        dest.close()
    relies = "storage/destination.py must not finish an upload that failed"
    assert not published, relies
    assert not unraisable, relies


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_fsspec_names_the_file_of_an_archive(tmp_path, kind):
    (tmp_path / "inside").mkdir()
    archive = shutil.make_archive(tmp_path / "archive", kind, tmp_path, "inside")
    files, _ = fsspec.core.url_to_fs(f"{kind}://inside::{archive}", skip_instance_cache=True)
    found = getattr(files, "fo", None)
    assert found is not None, "storage/backends/fsspec.py would not see an archive change"


@pytest.mark.parametrize(
    "error",
    [aiohttp.ClientConnectorError, aiohttp.ServerDisconnectedError, aiohttp.ClientPayloadError],
)
def test_aiohttp_names_its_network_errors_as_expected(error):
    names = {kind.__name__ for kind in error.__mro__}
    assert names & NETWORK_ERRORS, "storage/network/library_errors.py would not retry this error"
