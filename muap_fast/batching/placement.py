"""Describes how prompts change the length of a sequence."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PromptPlacement:
    layer_count: int = 0  # the consecutive layers of each tower that get prompts
    inserted_length: int = 0  # tokens that each of them inserts, or 0 if the prompts are prefix keys and values
    per_sample: bool = False  # whether the prompt table has an entry for each sample, instead of each missing case
    # If it is not 0, only the first prompted layer inserts tokens. The others overwrite the first this many of them.
    overwritten_length: int = 0

    @property
    def insertion_count(self) -> int:
        """How many times a sequence grows."""
        if self.overwritten_length:
            return min(self.layer_count, 1)
        return self.layer_count if self.inserted_length else 0
