"""The one exception that this package raises for a user's mistake."""


class ModelError(Exception):
    """An input that a model cannot take. The message is fit to show without a traceback."""
