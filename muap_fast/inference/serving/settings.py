"""The server's flags. An export's serve.py contains this module, so it imports only the standard library."""

import argparse
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any

MAX_PORT = 65535


def _define_setting(default: Any, description: str, minimum: int = 1, maximum: int = 2**40) -> Any:
    return field(default=default, metadata={"help": description, "bounds": (minimum, maximum)})


@dataclass(frozen=True)
class ServerSettings:
    host: str = _define_setting("127.0.0.1", "address to listen on; 0.0.0.0 lets other machines connect")
    port: int = _define_setting(8000, "port to listen on; 0 selects a free one", 0, MAX_PORT)
    max_batch_size: int = _define_setting(32, "most samples in one call of the model")
    max_queue_size: int = _define_setting(256, "most samples that wait, and most requests in flight")
    max_samples: int = _define_setting(64, "most samples in a request")
    max_request_bytes: int = _define_setting(2**25, "most bytes in a request's body")
    max_pixels: int = _define_setting(64_000_000, "most pixels in an image", maximum=160_000_000)
    max_characters: int = _define_setting(100_000, "most characters in a text")
    read_timeout: int = _define_setting(30, "seconds within which a request's body must arrive")

    @property
    def max_request_samples(self) -> int:
        """A request with more samples than the queue holds could never be accepted."""
        return min(self.max_samples, self.max_queue_size)


def _parse_integer(minimum: int, maximum: int, text: str) -> int:
    if not (text.isdecimal() and minimum <= int(text) <= maximum):
        raise argparse.ArgumentTypeError(f"must be a whole number from {minimum} to {maximum}, not {text!r}")
    return int(text)


def _parse_host(text: str) -> str:
    if not text.strip():  # A socket takes an empty host, as from an unset variable, for all interfaces.
        raise argparse.ArgumentTypeError("must not be empty")
    return text


def add_server_arguments(parser: argparse.ArgumentParser) -> None:
    for setting in fields(ServerSettings):
        is_host = setting.name == "host"
        parser.add_argument(
            "--" + setting.name.replace("_", "-"),
            type=_parse_host if is_host else partial(_parse_integer, *setting.metadata["bounds"]),
            default=setting.default,
            metavar="ADDRESS" if is_host else "N",
            help=f"{setting.metadata['help']} (default: {setting.default})",
        )


def get_server_settings(arguments: argparse.Namespace) -> ServerSettings:
    return ServerSettings(**{setting.name: getattr(arguments, setting.name) for setting in fields(ServerSettings)})
