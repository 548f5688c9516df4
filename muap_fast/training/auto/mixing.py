"""Fits the `mixing_weights` of an `EnsembleHead` on held-out scores."""

from collections.abc import Sequence
from itertools import product

import torch
from torch import Tensor

from muap_fast.modalities.modality import MODALITIES, TOWER_BITS, Case
from muap_fast.model.ensemble_head import MEMBERS, Member, MemberKind, mix_members
from muap_fast.model.losses import compute_sample_losses
from muap_fast.training.auto.held_out import HeldOutScores

# These factors give each kind of scores about the scale of logits. A regression's scores are about probabilities.
SCORE_SCALES: dict[MemberKind, float] = {"kernel": 8.0, "names": 4.0, "tfidf": 4.0}
# Standard deviations of the Gaussian priors: on the factors that all cases share, and on each case's deviation from
# them. The second keeps a case with few scenarios close to the others.
SHARED_STD = 1.0
CASE_STD = 0.2
# No weight but the constant may be negative. Held-out samples of very rare classes would otherwise invert predictions.
MIN_LINEAR_FACTOR = 0.05
MAX_ITERATIONS = 50
MAX_FITTED_SCORES = 2**20  # scenarios x classes. A few dozen weights need no more, so the rest are not read.
MIN_FITTED_SCENARIOS = 2000


def _get_unit_weights(members: Sequence[Member], kinds: Sequence[MemberKind], is_multilabel: bool) -> Tensor:
    """Returns the weights [cases, columns] that the fitted factors multiply. A zero disables a member."""
    case_count = len(Case) if len(members) == len(MEMBERS) else TOWER_BITS + 1
    units = torch.zeros(case_count, len(members) + 2, dtype=torch.float64)
    units[:, 0] = 1.0
    if "kernel" in kinds:  # The members of extra modalities have the weight of a tower's in a complete sample.
        units[:, 1 + len(MEMBERS) : -1] = SCORE_SCALES["kernel"] / len(MODALITIES)
    for case, kind in product(range(case_count), kinds):
        columns = [
            1 + index for index, member in enumerate(MEMBERS) if member.kind == kind and not case & member.modality.bit
        ]
        units[case, columns] = SCORE_SCALES[kind] / max(1, len(columns))
    if kinds and is_multilabel:
        # A constant cancels in a softmax. For independent labels it moves a score of one half to a logit of zero.
        units[: len(Case), -1] = -SCORE_SCALES["kernel"] / 2
    return units


def compute_mixed_logits(scores: HeldOutScores, inverse_strength: float, mixing_weights: Tensor) -> Tensor:
    """Returns [scenarios, classes]."""
    scenario_weights = mixing_weights[torch.from_numpy(scores.missing_mask & TOWER_BITS).long()]
    return mix_members(scenario_weights, scores.linear_logits[inverse_strength], scores.member_scores)


def fit_mixing_weights(
    scores: HeldOutScores, inverse_strength: float, kinds: Sequence[MemberKind], class_weights: Tensor | None
) -> Tensor:
    """Returns the float32 weights [cases, columns] with the greatest posterior probability."""
    scores = scores.subsample_scenarios(max(MIN_FITTED_SCENARIOS, MAX_FITTED_SCORES // scores.member_scores.shape[2]))
    is_multilabel = scores.targets.ndim == 2
    units = _get_unit_weights(scores.members, kinds, is_multilabel)
    prior_mean = 0.5 if kinds else 1.0
    # The members of one kind share a factor, so that a case without scenarios still gets a fitted one. An extra
    # modality may be noise or decisive, so it has its own.
    member_names = [kind if modality in MODALITIES else modality.name for kind, modality in scores.members]
    factor_names = ["linear", *member_names, "constant"]
    factor_columns = torch.tensor([factor_names.index(name) for name in factor_names])
    min_factors = torch.tensor([MIN_LINEAR_FACTOR, *[0.0] * len(member_names), -torch.inf], dtype=torch.float64)
    shared_offsets = torch.zeros(len(factor_names), dtype=torch.float64, requires_grad=True)
    case_offsets = torch.zeros_like(units, requires_grad=True)
    targets = torch.from_numpy(scores.targets)
    # `compute_sample_losses` averages over labels, and the likelihood sums over them.
    scenario_weights = torch.from_numpy(scores.weights) * (targets.shape[1] if is_multilabel else 1)
    optimizer = torch.optim.LBFGS(
        [shared_offsets, case_offsets], max_iter=MAX_ITERATIONS, line_search_fn="strong_wolfe"
    )

    def compute_weights() -> Tensor:
        factors = prior_mean + SHARED_STD * shared_offsets[factor_columns] + CASE_STD * case_offsets
        return (units * factors.clamp(min=min_factors)).float()

    def evaluate_objective() -> Tensor:
        optimizer.zero_grad()
        logits = compute_mixed_logits(scores, inverse_strength, compute_weights())
        losses = compute_sample_losses(logits, targets, class_weights=class_weights)
        penalty = (shared_offsets.square().sum() + case_offsets.square().sum()) / 2
        objective = (losses.double() @ scenario_weights + penalty) / (1 + scenario_weights.sum())
        objective.backward()
        return objective

    optimizer.step(evaluate_objective)
    return compute_weights().detach()
