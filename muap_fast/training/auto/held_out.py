"""The predictions of an `EnsembleHead`'s members for scenarios that they were not fitted on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from muap_fast.batching.samples import Samples
from muap_fast.evaluation.scenarios import Scenarios
from muap_fast.model.ensemble_head import MEMBERS, EnsembleHead, Member
from muap_fast.training.logistic_regression import HeadState

SCENARIOS_PER_CHUNK = 4096


@dataclass(frozen=True)
class HeldOutScores:
    """Every array has a row for each scenario, and every tensor is on the CPU."""

    linear_logits: Mapping[float, Tensor]  # [scenarios, classes] for each inverse strength of the linear classifier
    member_scores: Tensor  # [scenarios, members, classes]
    missing_mask: np.ndarray
    targets: np.ndarray
    weights: np.ndarray  # of the scenario in the mixture of cases. A scenario with weight 0 has no influence.
    groups: np.ndarray  # The errors of the scenarios in one group are correlated.
    members: tuple[Member, ...] = MEMBERS  # those of `member_scores`

    def __len__(self) -> int:
        return len(self.weights)

    @property
    def sample_count(self) -> int:
        """The weights of one sample's scenarios add up to 1."""
        return round(float(self.weights.sum()))

    def subsample_scenarios(self, max_count: int) -> "HeldOutScores":
        """Returns a pseudorandom subset of at most `max_count` scenarios."""
        if len(self) <= max_count:
            return self
        indices = np.sort(np.random.default_rng(0).choice(len(self), max_count, replace=False))
        rows = torch.from_numpy(indices)
        return HeldOutScores(
            linear_logits={strength: logits[rows] for strength, logits in self.linear_logits.items()},
            member_scores=self.member_scores[rows],
            missing_mask=self.missing_mask[indices],
            targets=self.targets[indices],
            weights=self.weights[indices],
            groups=self.groups[indices],
            members=self.members,
        )

    def exclude_scenarios(self, is_excluded: np.ndarray) -> "HeldOutScores":
        """`is_excluded` is bool, and covers the leading scenarios."""
        weights = self.weights.copy()
        weights[: len(is_excluded)][is_excluded] = 0
        return replace(self, weights=weights)


def concatenate_scores(parts: Sequence[HeldOutScores]) -> HeldOutScores:
    """Joins the scenarios of `parts`, in order. No two parts share a group."""
    group_offsets = np.cumsum([0, *(part.groups.max() + 1 for part in parts[:-1])])
    return HeldOutScores(
        linear_logits={
            strength: torch.cat([part.linear_logits[strength] for part in parts]) for strength in parts[0].linear_logits
        },
        member_scores=torch.cat([part.member_scores for part in parts]),
        missing_mask=np.concatenate([part.missing_mask for part in parts]),
        targets=np.concatenate([part.targets for part in parts]),
        weights=np.concatenate([part.weights for part in parts]),
        groups=np.concatenate([part.groups + offset for part, offset in zip(parts, group_offsets, strict=True)]),
        members=parts[0].members,
    )


@torch.no_grad()
def score_members(
    head: EnsembleHead,
    linear_states: Mapping[float, HeadState],
    samples: Samples,
    scenarios: Scenarios,
    groups: np.ndarray,
) -> HeldOutScores:
    """Scores the mixture of `scenarios` with the members of `head` and with each of `linear_states`.

    `samples` must have its features, and `groups` is [samples]. `head` is left with the last of `linear_states`.
    """
    mixture_size = len(scenarios.mixture_weights)
    sample_indices = scenarios.sample_indices[:mixture_size]
    missing_mask = scenarios.missing_mask[:mixture_size]
    member_scores = []
    linear_logits: dict[float, list[Tensor]] = {strength: [] for strength in linear_states}
    for start in range(0, mixture_size, SCENARIOS_PER_CHUNK):
        chunk = slice(start, start + SCENARIOS_PER_CHUNK)
        features = samples.get_features(sample_indices[chunk], missing_mask[chunk])
        features = head.add_text_features(features, samples.iter_texts(sample_indices[chunk], missing_mask[chunk]))
        member_scores.append(head.compute_member_scores(features.values, features.present).cpu())
        for strength, state in linear_states.items():
            head.load_linear_state(state)
            linear_logits[strength].append(head.compute_linear_logits(features.values, features.present).cpu())
    return HeldOutScores(
        linear_logits={strength: torch.cat(chunks) for strength, chunks in linear_logits.items()},
        member_scores=torch.cat(member_scores),
        missing_mask=missing_mask,
        targets=scenarios.targets[:mixture_size],
        weights=scenarios.mixture_weights,
        groups=groups[sample_indices],
        members=head.members,
    )
