"""Describes the token sequences that a tower reads."""

from dataclasses import dataclass
from typing import Literal

from muap_fast.modalities.modality import Modality

# Which hidden state is a tower's output:
#   first, last: that of the first or last input token
#   prompt: that of the last prompt token
#   pool: the result of a last layer whose one query attends to the input tokens
#   mean: the mean over the input tokens, after the final norm
#   all: every token's, before any final norm
#   input: the only input token, of a tower that has no layers
Readout = Literal["first", "last", "prompt", "pool", "mean", "all", "input"]


@dataclass(frozen=True)
class View:
    """A subset of a sample's modalities that runs as a sequence of its own, and yields the feature `name`."""

    name: str
    modalities: tuple[Modality, ...]


@dataclass(frozen=True)
class SequenceFormat:
    modalities: tuple[Modality, ...]  # in the order of their tokens
    readout: Readout = "first"
    causal: bool = False  # Prompts then precede the input tokens, which could not attend to them otherwise.
    views: tuple[View, ...] = ()  # in order of preference. Without any, a sample is one sequence.
