"""The errors that commands raise for a user's mistake."""


class UsageError(Exception):
    """The command was given something that it cannot use."""


class SetupError(UsageError):
    """A part that speaking needs is missing or damaged. No other text or checkpoint would do better."""
