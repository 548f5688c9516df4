"""The error for an adapter that has no form in the requested format."""

from muap_fast.errors import ConfigError


class UnsupportedExportError(ConfigError):
    """The adapter's method, backbone or head cannot be exported."""


def make_unsupported_error(description: str) -> UnsupportedExportError:
    """Returns the error for the model or component that `description` names."""
    return UnsupportedExportError(f"can't export {description}: serve this adapter with muap_fast.load")
