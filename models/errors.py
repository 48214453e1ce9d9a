"""The error for a model that cannot be found or faithfully run."""


class ModelError(ValueError):
    """The message names the cause and the remedy."""


class TextTooLongError(ModelError):
    """A text has too many characters to fit the token limit, so it was not tokenized."""
