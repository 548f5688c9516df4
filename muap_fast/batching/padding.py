"""Rounds a tower's numbers of sequences and tokens up to buckets, so that few CUDA graphs serve all batches."""

from typing import NamedTuple

MIN_SPACING = 32  # tokens
SEQUENCE_BUCKET_COUNT = 4  # between an empty batch and a full one, for a tower that runs for only some samples


def get_bucket_spacing(token_count: int) -> int:
    """Returns the distance between padded sizes near `token_count`: at most 1/16 of it, and at least `MIN_SPACING`."""
    return max(MIN_SPACING, 1 << max(0, token_count.bit_length() - 5))


def round_max_length(max_length: int) -> int:
    """Returns a bound on the sequences' lengths that similar batches share."""
    return 1 << (max(max_length, MIN_SPACING) - 1).bit_length()


def divide_rounding_up(value: int, divisor: int) -> int:
    return -(-value // divisor)


class Padding(NamedTuple):
    """The unused sequences that follow those of one tower."""

    output_index: int  # as in `PackedSequences`
    typical_token_count: int  # as in `Batch`. It covers all towers, so a small tower has few buckets.
    sequence_spacing: int  # The number of sequences becomes a multiple of this.

    def compute_lengths(self, sequence_count: int, token_count: int, max_length: int) -> list[int]:
        """Returns at least one length, each from 1 to `max_length`, to follow sequences with these totals."""
        token_spacing = get_bucket_spacing(max(token_count, self.typical_token_count))
        min_count = sequence_count + divide_rounding_up(token_spacing - 1, max_length - 1)
        count = divide_rounding_up(min_count, self.sequence_spacing) * self.sequence_spacing - sequence_count
        total_length = divide_rounding_up(token_count + count, token_spacing) * token_spacing - token_count
        length, remainder = divmod(total_length, count)
        return [length + 1] * remainder + [length] * (count - remainder)
