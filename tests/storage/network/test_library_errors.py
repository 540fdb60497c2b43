"""What becomes of another library's error."""

from layerfeed.common.errors import DeniedError, TransientError
from layerfeed.storage.network.library_errors import classify


def test_a_signature_is_dropped_from_a_url_that_has_no_scheme():
    fault = classify(ConnectionError("No answer with url: /c/b?sv=1&sig=SECRET (Caused by X)"))
    assert (type(fault), str(fault)) == (TransientError, "No answer with url: /c/b (Caused by X)")


def test_a_denial_is_not_retried_for_its_cause():
    error = PermissionError("No")
    error.__cause__ = ConnectionResetError()
    assert isinstance(classify(error), DeniedError)
