"""Models a given label as a true label that out-of-fold scores predict, followed by a random flip.

The scores' weights and the flip rates are fitted together, by maximizing the likelihood of the given labels. A clean
data set therefore gets low flip rates, and few of its hard samples are reported.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from muap_fast.modalities.modality import TOWER_BITS

# Each parameter is an offset from these values in units of its prior's standard deviation, so its prior is N(0, 1).
PRIOR_WEIGHT_LOGIT = -2.5
PRIOR_FLIP_LOGIT = -2.0
WEIGHT_LOGIT_STD = 2.0
FLIP_LOGIT_STD = 2.0
CASE_BIAS_STD = 5.0
MAX_WEIGHT = 100.0  # The bound keeps the objective finite at any step of the line search.
MAX_FLIP_FRACTION = 0.4
MAX_PAIRED_CLASSES = 256  # With more classes, a pair of classes has no flip rate of its own.
MAX_ITERATIONS = 100
CASE_COUNT = TOWER_BITS + 1  # A sample with an extra modality may lack both the text and the image.


class NoiseModel(nn.Module):
    """`frequencies` [classes] are the smoothed fractions of the samples that have each given label.

    A flip's prior rate is proportional to the frequency of the label that it gives. Otherwise weak features would let
    flips explain every sample of a rare class.
    """

    def __init__(self, frequencies: Tensor, tower_count: int) -> None:
        super().__init__()
        self.frequencies = frequencies
        self.weight_offsets = nn.Parameter(torch.zeros(CASE_COUNT, tower_count))
        self.frequency_exponent = nn.Parameter(torch.zeros(()))

    def _mix_scores(self, scores: Tensor, missing_mask: Tensor) -> Tensor:
        """Returns [samples, classes] for `scores` [samples, towers, classes]."""
        weights = MAX_WEIGHT * (PRIOR_WEIGHT_LOGIT + WEIGHT_LOGIT_STD * self.weight_offsets).sigmoid()[missing_mask]
        return (weights[:, :, None] * scores).sum(1)

    def forward(self, scores: Tensor, missing_mask: Tensor, targets: Tensor) -> Tensor:
        """Returns log P(true label, given label | `scores`), whose last dimension is the true label."""
        raise NotImplementedError

    def find_errors(self, scores: Tensor, missing_mask: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the probabilities [samples] that `targets` are wrong, and corrections in the shape of `targets`."""
        raise NotImplementedError

    def _compute_objective(self, scores: Tensor, missing_mask: Tensor, targets: Tensor) -> Tensor:
        """Returns the negative log posterior of the parameters, for each sample."""
        log_likelihood = self(scores, missing_mask, targets).logsumexp(-1).sum()
        penalty = sum(parameter.square().sum() / 2 for parameter in self.parameters())
        return (penalty - log_likelihood) / len(targets)

    def fit_parameters(self, scores: Tensor, missing_mask: Tensor, targets: Tensor) -> bool:
        """Returns whether the fit explains `targets` better than the labels' frequencies alone do."""
        optimizer = torch.optim.LBFGS(self.parameters(), max_iter=MAX_ITERATIONS, line_search_fn="strong_wolfe")

        def evaluate_objective() -> Tensor:
            optimizer.zero_grad()
            objective = self._compute_objective(scores, missing_mask, targets)
            objective.backward()
            return objective.detach()

        optimizer.step(evaluate_objective)
        likelihoods = self.frequencies[targets] if targets.ndim == 1 else (1 - targets - self.frequencies).abs()
        return bool(evaluate_objective() < -likelihoods.log().sum() / len(targets))


class SingleLabelNoise(NoiseModel):
    """The flip rates form a matrix [true class, given class]."""

    def __init__(self, frequencies: Tensor, tower_count: int) -> None:
        super().__init__(frequencies, tower_count)
        class_count = len(frequencies)
        self.flip_offset = nn.Parameter(torch.zeros(()))
        paired_count = class_count if class_count <= MAX_PAIRED_CLASSES else 1
        self.pair_offsets = nn.Parameter(torch.zeros(paired_count, paired_count))

    def _compute_log_transitions(self) -> Tensor:
        """Returns log P(given class | true class) as [true class, given class].

        Flips make up less than `MAX_FLIP_FRACTION` of each given class, and take less than that of each true class.
        """
        log_frequencies = self.frequencies.log()
        is_unchanged = torch.eye(len(log_frequencies), dtype=torch.bool, device=log_frequencies.device)
        flip_logits = PRIOR_FLIP_LOGIT + FLIP_LOGIT_STD * self.flip_offset + self.pair_offsets
        # Column c has the fractions of the given class c that come from each true class.
        log_fractions = torch.where(is_unchanged, 0, flip_logits + log_frequencies[:, None]).log_softmax(0)
        # Row y has the fractions of the true class y that go to each given class.
        row_logits = torch.where(is_unchanged, 0, log_fractions + log_frequencies - log_frequencies[:, None])
        log_rates = math.log(MAX_FLIP_FRACTION) + row_logits.log_softmax(1)
        return torch.where(is_unchanged, (1 - MAX_FLIP_FRACTION + log_rates.exp()).log(), log_rates)

    def forward(self, scores: Tensor, missing_mask: Tensor, targets: Tensor) -> Tensor:
        logits = self._mix_scores(scores, missing_mask) + self.frequency_exponent * self.frequencies.log()
        return logits.log_softmax(1) + self._compute_log_transitions().T[targets]

    def find_errors(self, scores: Tensor, missing_mask: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        posterior = self(scores, missing_mask, targets).softmax(1)
        other_probabilities = posterior.scatter(1, targets[:, None], 0)
        return other_probabilities.sum(1).clamp(max=1), other_probabilities.argmax(1)


class MultiLabelNoise(NoiseModel):
    """Each label is a binary task, with one rate at which it is wrongly given and one at which it is omitted."""

    def __init__(self, frequencies: Tensor, tower_count: int) -> None:
        super().__init__(frequencies, tower_count)
        self.case_biases = nn.Parameter(torch.zeros(CASE_COUNT, 1))
        self.class_biases = nn.Parameter(torch.zeros(len(frequencies)))
        self.flip_offsets = nn.Parameter(torch.zeros(2))

    def forward(self, scores: Tensor, missing_mask: Tensor, targets: Tensor) -> Tensor:
        biases = CASE_BIAS_STD * self.case_biases[missing_mask] + self.class_biases
        logits = self._mix_scores(scores, missing_mask) + biases + self.frequency_exponent * self.frequencies.logit()
        # Flips may explain at most `MAX_FLIP_FRACTION` of the rarer value of a label.
        value_frequencies = torch.stack([1 - self.frequencies, self.frequencies], dim=1)  # [classes, true value]
        max_flip_rates = MAX_FLIP_FRACTION * value_frequencies.amin(1, keepdim=True) / value_frequencies
        log_flip_rates = max_flip_rates.log() + F.logsigmoid(PRIOR_FLIP_LOGIT + FLIP_LOGIT_STD * self.flip_offsets)
        is_flipped = torch.stack([targets == 1, targets == 0], dim=2)  # [samples, classes, true value]
        log_transitions = torch.where(is_flipped, log_flip_rates, (-log_flip_rates.exp()).log1p())
        return F.logsigmoid(torch.stack([-logits, logits], dim=2)) + log_transitions

    def find_errors(self, scores: Tensor, missing_mask: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """A sample's probability is that of its likeliest error."""
        probabilities = self(scores, missing_mask, targets).softmax(2)[:, :, 1]
        return (probabilities - targets).abs().amax(1), (probabilities > 0.5).to(targets.dtype)
