"""The one way in which a part of `patch` gives up."""


class UnsupportedError(Exception):
    """Its message says why code is left alone, and completes a sentence after "since"."""
