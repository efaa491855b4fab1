"""The errors that the frontend raises on purpose."""


class DataError(Exception):
    """Something is wrong with the user's files or settings; the message says what to do."""


class BadClip(DataError):
    """One utterance cannot be used. `reason` is the key that it is counted under."""

    def __init__(self, reason: str, detail: str) -> None:
        super().__init__(reason, detail)
        self.reason = reason
        self.detail = detail

    def __str__(self) -> str:
        return self.detail
