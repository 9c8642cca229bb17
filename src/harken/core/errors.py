"""The one error that callers tell apart from bad input."""


class Unsupported(ValueError):
    """A module cannot do what was asked, by its nature: stream, take a window, or be exported."""
