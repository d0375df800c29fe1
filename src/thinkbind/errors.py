"""The exception for errors that are shown to the user."""


class ThinkbindError(Exception):
    """Invalid usage or input. The message is one line that names the cause and the location."""
