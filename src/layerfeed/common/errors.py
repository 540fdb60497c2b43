"""The exceptions that layerfeed raises."""

from layerfeed.common.wording import dtype_name


class LayerfeedError(Exception):
    """The base of every layerfeed error. The message names the cause and the cure."""


class OptionError(LayerfeedError, ValueError):
    """An argument has a name or a value that cannot work."""


class CheckpointError(LayerfeedError):
    """The checkpoint is damaged, incomplete or of a kind that cannot be streamed."""


class UnsupportedError(CheckpointError):
    """The checkpoint may be sound, but cannot be run as things are."""


class NonFiniteError(LayerfeedError):
    """The model's output has overflowed, perhaps for one input alone."""

    @classmethod
    def of(cls, dtype: object) -> "NonFiniteError":
        return cls(
            f"The model overflowed {dtype_name(dtype)}, so its output is not "
            'numbers. Open it with dtype="bfloat16" or dtype="float32".'
        )


class StoreError(LayerfeedError):
    """A store failed in a way that trying again will not mend."""


class MissingFileError(StoreError, FileNotFoundError):
    """The store works, but has no file of that name."""


class DeniedError(StoreError):
    """The store refused the credentials, or their absence."""


class DeniedOrMissingError(DeniedError):
    """The store denied a file, which may only mean that the file does not exist.

    S3, and the servers in front of it, answer so to a client that may not list.
    """


class UnreachableError(StoreError):
    """A passing fault outlasted every retry."""


class ChangedError(StoreError):
    """A file is no longer the version that was opened."""

    @classmethod
    def of(cls, where: str) -> "ChangedError":
        return cls(
            f"{where} changed after the model was opened, and two versions are never mixed. "
            "Open the model again."
        )


class TransientError(LayerfeedError):
    """A passing fault. A store raises it to ask for a retry.

    `retry_after` is the number of seconds for which the server asked to be left alone.
    """

    def __init__(self, message: str = "", *, retry_after: float | None = None) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class ThrottledError(TransientError):
    """The server wants fewer requests."""
