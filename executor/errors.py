"""The executor's exceptions."""


class ExecutorError(RuntimeError):
    """A failure whose message is all that a user needs: what is wrong, where, and what to do."""


class DamagedFile(ExecutorError):
    """A stored file is missing in part, cut off or altered."""


class CvInterrupted(Exception):
    """Raised on every rank when a stop signal cuts a scheduled validation short."""
