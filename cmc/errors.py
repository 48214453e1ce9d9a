"""The error for a mistake that the user can mend."""


class InputError(ValueError):
    """Bad input or settings. The message names the cause and the remedy."""
