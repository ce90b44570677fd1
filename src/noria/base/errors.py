"""The one error and the one warning that users meet."""

import warnings


class NoriaError(Exception):
    """A failure that the user can mend. The message gives the cause and the remedy."""


class StageLostError(NoriaError):
    """A stage died and has been started again, with nothing in its cache."""


class NoriaWarning(UserWarning):
    """The work goes on, but in a slower or different way than was asked for."""


def warn(message: str) -> None:
    warnings.warn(message, NoriaWarning, stacklevel=2)
