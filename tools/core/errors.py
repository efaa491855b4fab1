"""The error that commands raise for a user's mistake."""


class UsageError(Exception):
    """The command was given something that it cannot use."""
