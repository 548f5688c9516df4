"""A head that mixes the linear classifier of a dual encoder with other scores that need no gradient step."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from muap_fast.batching.features import Features, FeatureSpec
from muap_fast.data.extra_schema import ExtraSchema
from muap_fast.modalities.modality import FEATURES, IMAGE, MODALITIES, TEXT, TOWER_BITS, Case, Modality
from muap_fast.model.heads import DualEncoderHead, NamedTensors
from muap_fast.model.kernel_regressor import KernelRegressor, TableKernelRegressor
from muap_fast.model.term_regressor import TermRegressor

MemberKind = Literal["kernel", "names", "tfidf"]
TERM_SCORES = "term_scores"  # the name of the feature that holds the output of the `TermRegressor`
TERM_VOCABULARY = "tfidf"


class Member(NamedTuple):
    """One source of class scores. It is zero for a sample that lacks `modality`."""

    kind: MemberKind
    modality: Modality


# The columns of `EnsembleHead.mixing_weights` are for the linear logits, these members, any members of extra
# modalities, and a constant. Its rows are for the cases of text and image.
MEMBERS = (
    Member("kernel", TEXT),
    Member("kernel", IMAGE),
    Member("names", TEXT),
    Member("names", IMAGE),
    Member("tfidf", TEXT),
)


def is_linear_tensor(name: str) -> bool:
    """Returns whether a `DualEncoderHead` has the tensor `name` too."""
    return name.startswith(("classifier.", "feature_", "extras."))


class EnsembleHead(DualEncoderHead):
    """The logits are a weighted sum of the linear logits and `MEMBERS`, with a row of `mixing_weights` for each case.

    Initially the linear logits have all the weight, so the head trains and predicts as a `DualEncoderHead`. The members
    and the weights are fitted afterward. The member `names` is the product of a tower's standardized output with the
    text tower's output for each class's name, and is zero for an image tower that is not aligned with that.
    """

    members: tuple[Member, ...] = MEMBERS
    name_embeddings: Tensor  # [classes, readout size], or without rows if the head has no members
    mixing_weights: Tensor  # [cases, 1 + members + 1]

    def __init__(
        self,
        readout_size: int | tuple[int, ...],
        block_sizes: Mapping[str, int],
        block_counts: Mapping[str, int],
        class_count: int,
    ) -> None:
        super().__init__(readout_size, class_count)
        self._readout_sizes = dict(zip(block_sizes, self.feature_sizes, strict=True))
        self.regressors = nn.ModuleDict(
            {
                name: KernelRegressor(size, block_sizes[name], block_counts[name], class_count)
                for name, size in self._readout_sizes.items()
            }
        )
        self.name_embeddings = nn.Buffer(torch.zeros(0, self._readout_sizes[TEXT.name]))
        self.tfidf = TermRegressor(class_count)
        self.mixing_weights = nn.Buffer(F.pad(torch.ones(len(Case), 1), (0, len(MEMBERS) + 1)))

    def add_extra_modalities(self, schema: ExtraSchema) -> None:
        """Each gets a kernel member. With them a sample may lack both text and image, which is one more case."""
        if not schema:
            return
        super().add_extra_modalities(schema)
        for modality in schema.modalities:
            regressor = self.get_regressor(IMAGE.name).create_untrained_copy()
            if modality == FEATURES:
                regressor = TableKernelRegressor(schema.feature_size, self.classifier.out_features)
            self.regressors[modality.name] = regressor.to(self.mixing_weights.device)
            self._readout_sizes[modality.name] = self.extras[modality.name].size
            self.members += (Member("kernel", modality),)
        self.mixing_weights = F.pad(self.mixing_weights.new_ones(TOWER_BITS + 1, 1), (0, len(self.members) + 1))

    def get_regressor(self, name: str) -> KernelRegressor:
        regressor = self.regressors[name]
        assert isinstance(regressor, KernelRegressor)
        return regressor

    def select_readouts(self, features: NamedTensors) -> dict[str, Tensor]:
        """Returns each tower's output without the features of its tapped layers."""
        return {name: features[name][:, :size] for name, size in self._readout_sizes.items()}

    def select_classifier_features(self, features: Features) -> Features:
        specs = tuple(replace(spec, size=self._readout_sizes[spec.name]) for spec in features.specs)
        matrix = torch.cat(list(self.select_readouts(features.values).values()), dim=1)
        return Features(specs, matrix, features.presence)

    def fit_standardization(self, features: NamedTensors, present: NamedTensors) -> None:
        super().fit_standardization(self.select_readouts(features), present)

    def standardize_features(self, features: NamedTensors, present: NamedTensors) -> Tensor:
        return super().standardize_features(self.select_readouts(features), present)

    def add_text_features(self, features: Features, texts: Iterable[str]) -> Features:
        if not self.tfidf.terms:
            return features
        scores = self.tfidf.score_texts(list(texts))
        spec = FeatureSpec(TERM_SCORES, (TEXT,), scores.shape[1])
        return features.append_feature(spec, scores, features.present[TEXT.name])

    def compute_linear_logits(self, features: NamedTensors, present: NamedTensors) -> Tensor:
        """Returns [samples, classes]."""
        return super().forward(features, present)

    def compute_member_scores(self, features: NamedTensors, present: NamedTensors) -> Tensor:
        """Returns [samples, members, classes]."""
        standardized = self.standardize_features(features, present).split(list(self._readout_sizes.values()), dim=1)
        standardized_by_name = dict(zip(self.regressors, standardized, strict=True))
        member_scores: list[Tensor] = []
        for kind, modality in self.members:
            if kind == "kernel":
                regressor = self.get_regressor(modality.name)
                scores = regressor(features[modality.name])
                if modality not in MODALITIES:  # No row of weights depends on its presence, so zero must be neutral.
                    scores = scores - regressor.intercept
            elif kind == "names" and modality == IMAGE and not self.is_aligned:
                scores = torch.zeros_like(member_scores[0])
            elif kind == "names":
                scores = standardized_by_name[modality.name] @ self.name_embeddings.T
            else:
                scores = features[TERM_SCORES] if self.tfidf.terms else torch.zeros_like(member_scores[0])
            member_scores.append(scores * present[modality.name][:, None])
        return torch.stack(member_scores, dim=1)

    def forward(self, features: NamedTensors, present: NamedTensors) -> Tensor:
        cases = torch.stack([(~present[modality.name]).long() * modality.bit for modality in MODALITIES]).sum(0)
        weights = self.mixing_weights.index_select(0, cases)
        linear_logits = self.compute_linear_logits(features, present)
        if not len(self.name_embeddings):
            return weights[:, :1] * linear_logits
        return mix_members(weights, linear_logits, self.compute_member_scores(features, present))

    @torch.no_grad()
    def scale_logits(self, factor: float) -> None:
        self.mixing_weights.mul_(factor)

    def load_linear_state(self, state: NamedTensors) -> None:
        """Loads only the linear classifier from `state`."""
        self.load_state_dict({name: state[name] for name in state if is_linear_tensor(name)}, strict=False)

    def keep_members(self, kinds: Sequence[MemberKind]) -> None:
        """Deletes the weights of the other kinds, because they describe training samples."""
        if "kernel" not in kinds:
            for name in self.regressors:
                self.get_regressor(name).allocate_landmarks(0)
        if "names" not in kinds:
            self.name_embeddings = self.name_embeddings[:0]
        if "tfidf" not in kinds:
            self.tfidf.allocate_terms(())

    def get_vocabularies(self) -> Mapping[str, tuple[str, ...]]:
        return {TERM_VOCABULARY: self.tfidf.terms} if self.tfidf.terms else {}

    def load_vocabularies(self, vocabularies: Mapping[str, tuple[str, ...]]) -> None:
        self.tfidf.allocate_terms(vocabularies.get(TERM_VOCABULARY, ()))

    def allocate_tensors(self, tensors: NamedTensors) -> None:
        for name in self.regressors:
            landmarks = tensors.get(f"regressors.{name}.landmarks")
            if landmarks is not None and landmarks.ndim == 2:
                self.get_regressor(name).allocate_landmarks(len(landmarks) if landmarks.numel() else 0)
        has_members = "name_embeddings" in tensors and tensors["name_embeddings"].numel()
        name_count = self.classifier.out_features if has_members else 0
        self.name_embeddings = self.name_embeddings.new_zeros(name_count, self._readout_sizes[TEXT.name])

    def remap_classes(self, tensors: NamedTensors, source_indices: Sequence[int | None]) -> dict[str, Tensor]:
        """Keeps only the adapter's linear classifier. Its members describe its training samples, and are refitted."""
        unfitted = {name: tensor for name, tensor in self.state_dict().items() if not is_linear_tensor(name)}
        return super().remap_classes(tensors, source_indices) | unfitted


def mix_members(weights: Tensor, linear_logits: Tensor, member_scores: Tensor) -> Tensor:
    """Returns the logits [samples, classes], given each sample's row of `mixing_weights`."""
    member_logits = (weights[:, None, 1:-1] @ member_scores).squeeze(1)
    return weights[:, :1] * linear_logits + member_logits + weights[:, -1:]
