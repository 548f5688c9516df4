"""The exceptions that muap-fast raises for bad input. The command line prints them without a traceback."""


class MuapError(Exception):
    """Base class. The message names the cause; the subclass says which input must change."""


class ConfigError(MuapError):
    """A setting is unknown, is out of range, or conflicts with another setting, the backbone or the data."""


class DataError(MuapError):
    """A table, label, text or image is missing, malformed or ambiguous."""


class BackboneError(MuapError):
    """A pretrained model cannot be found or loaded, or differs from the one that an adapter was trained on."""


class MethodError(MuapError):
    """A custom method or backbone family violates its interface."""


class ArtifactError(MuapError):
    """A stored adapter, checkpoint, run or sweep is missing, corrupt or incompatible with this invocation."""


class OutputError(MuapError):
    """An output path is locked or unwritable, or holds a file that muap-fast must not replace."""


class CacheError(MuapError):
    """The cache directory is unwritable, full or corrupt."""


class DeviceError(MuapError):
    """The device, a kernel, the launcher or an optional dependency cannot run the requested computation."""


class NumericalError(MuapError):
    """A loss, gradient or model output is not finite."""


class Stopped(KeyboardInterrupt):
    """A signal ended the command. Training has written a checkpoint by then."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_status = 128 + signal_number
