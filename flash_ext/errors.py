"""The error that bad arguments raise."""


class ArgumentError(ValueError, TypeError, RuntimeError):
    """An argument has a type, shape, device or value that attention cannot take.

    Torch raises `RuntimeError` or `TypeError` for the same mistakes, and handlers written for
    torch catch this too.
    """
