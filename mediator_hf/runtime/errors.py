"""The one family of exceptions that expected failures raise."""


class MediatorError(Exception):
    """An expected failure. Its message names the cause and needs no traceback."""


class OptionError(MediatorError, ValueError):
    """An option or a recipe is misspelt, impossible or past a limit."""


class CheckpointError(MediatorError, ValueError):
    """An input model is missing, damaged, unsupported or at odds with the others."""


class DataError(MediatorError, ValueError):
    """A prompts or task file cannot be read."""


class OutputError(MediatorError, OSError):
    """The result cannot be written or published."""


class RepositoryError(MediatorError, OSError):
    """A merged repository is damaged, or newer than this code."""


class ExpertError(RepositoryError):
    """An expert that is loaded on demand cannot be read. The other experts still work."""


class RouteError(MediatorError, ValueError):
    """A route is invalid, or cannot be worked out from the call."""


class VersionError(MediatorError, ImportError):
    """The installed transformers is older than this code supports."""
