"""Heads map named features to logits. They train in float32."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from muap_fast.backbones.backbone import Backbone
from muap_fast.batching.features import Features
from muap_fast.data.extra_schema import NO_EXTRAS, ExtraSchema
from muap_fast.errors import ConfigError
from muap_fast.modalities.modality import FEATURES

INITIAL_STD = 0.02
# Lower bound on `feature_scale`. Dividing by a near-zero scale would let a low-variance modality dominate the logits.
MIN_FEATURE_SCALE = 0.2
MIN_FEATURE_STD = 1e-4

NamedTensors = Mapping[str, Tensor]


class Head(nn.Module):
    """The classifier on the encoder's output.

    `features[name]` is float32 [samples, size], and `present[name]` is bool [samples].

    Where `present[name]` is False the encoder did not run, and the features are zeros. Zeros elsewhere are data.
    """

    extra_schema = NO_EXTRAS  # The features of its modalities follow those of the towers.

    def forward(self, features: NamedTensors, present: NamedTensors) -> Tensor:
        """Returns the logits [samples, classes]."""
        raise NotImplementedError

    def compute_losses(
        self, features: NamedTensors, present: NamedTensors, loss_function: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """Returns the training losses [samples]. `loss_function` maps logits [samples, classes] to [samples]."""
        return loss_function(self(features, present))

    def add_text_features(self, features: Features, texts: Iterable[str]) -> Features:
        """Outside training steps, appends any features that the head computes on the host from the whole `texts`."""
        return features

    def add_extra_modalities(self, schema: ExtraSchema) -> None:
        """Gives the untrained head an input for each modality of `schema`."""
        if schema:
            raise ConfigError(f"a {type(self).__name__} takes no feature columns and only one image")

    def get_output_layers(self) -> list[nn.Linear]:
        """Returns the layers that have one output for each class, and in whose parameters the logits are linear."""
        raise NotImplementedError

    @torch.no_grad()
    def scale_logits(self, factor: float) -> None:
        for layer in self.get_output_layers():
            for parameter in layer.parameters():
                parameter.mul_(factor)

    def allocate_tensors(self, tensors: NamedTensors) -> None:
        """Before `tensors` are loaded, resizes the buffers whose shapes depend on the training data."""

    def get_vocabularies(self) -> Mapping[str, tuple[str, ...]]:
        """Returns the lists of terms that the head has fitted, by name. The adapter stores them."""
        return {}

    def load_vocabularies(self, vocabularies: Mapping[str, tuple[str, ...]]) -> None:
        """Receives the adapter's result of `get_vocabularies`, before its tensors are loaded."""

    def remap_classes(self, tensors: NamedTensors, source_indices: Sequence[int | None]) -> dict[str, Tensor]:
        """Adapts the `tensors` of an adapter with other classes to this head.

        `source_indices` has, for each of this head's classes, its index in that adapter or None. A new class gets the
        mean of the adapter's weights, so its logit is their mean and it takes no sample from another class.
        """
        output_parameters = {parameter for layer in self.get_output_layers() for parameter in layer.parameters()}
        mean_index = -1
        selection = [mean_index if index is None else index for index in source_indices]
        remapped = dict(tensors)
        for name, parameter in self.named_parameters():
            if parameter in output_parameters and name in tensors:
                remapped[name] = torch.cat([tensors[name], tensors[name].mean(0, keepdim=True)])[selection]
        return remapped


class PoolerHead(Head):
    """The default head for one joint feature: the backbone's pooler, initialized from `pooler`, and an MLP."""

    def __init__(self, pooler: NamedTensors, class_count: int) -> None:
        super().__init__()
        hidden_size = len(pooler["weight"])
        self.pooler = nn.Linear(hidden_size, hidden_size)
        self.pooler.load_state_dict(pooler)
        hidden_layer = nn.Linear(hidden_size, 2 * hidden_size)
        output_layer = nn.Linear(2 * hidden_size, class_count)
        for linear in (hidden_layer, output_layer):
            nn.init.normal_(linear.weight, std=INITIAL_STD)
            nn.init.zeros_(linear.bias)
        self.classifier = nn.Sequential(
            OrderedDict(hidden=hidden_layer, norm=nn.LayerNorm(2 * hidden_size), gelu=nn.GELU(), out=output_layer)
        )

    def get_output_layers(self) -> list[nn.Linear]:
        return [cast(nn.Linear, self.classifier.out)]

    def forward(self, features: NamedTensors, present: NamedTensors) -> Tensor:
        (values,) = features.values()
        return self.classifier(self.pooler(values).tanh())


class ProbeHead(Head):
    """One Linear on standardized features. Its loss is convex, so L-BFGS can fit it."""

    classifier: nn.Linear

    def get_output_layers(self) -> list[nn.Linear]:
        return [self.classifier]

    def select_classifier_features(self, features: Features) -> Features:
        """Returns `features` without the columns that `standardize_features` does not read."""
        return features

    def fit_standardization(self, features: NamedTensors, present: NamedTensors) -> None:
        """Sets the statistics of `standardize_features` from training samples."""
        raise NotImplementedError

    def standardize_features(self, features: NamedTensors, present: NamedTensors) -> Tensor:
        """Returns the classifier's input [samples, columns]. It does not depend on the parameters."""
        raise NotImplementedError

    def compute_column_weights(self) -> Tensor:
        """Returns the weights [classes, columns] of the standardized features."""
        return self.classifier.weight

    def forward(self, features: NamedTensors, present: NamedTensors) -> Tensor:
        standardized = self.standardize_features(features, present)
        return F.linear(standardized, self.compute_column_weights(), self.classifier.bias)


class LinearHead(ProbeHead):
    """Concatenates all features, and gives each column the same variance and the vector a length of about 1."""

    def __init__(self, feature_size: int, class_count: int) -> None:
        super().__init__()
        self.feature_mean = nn.Buffer(torch.zeros(feature_size))
        self.feature_scale = nn.Buffer(torch.ones(feature_size))
        self.classifier = nn.utils.skip_init(nn.Linear, feature_size, class_count)
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    @torch.no_grad()
    def fit_standardization(self, features: NamedTensors, present: NamedTensors) -> None:
        sizes = [values.shape[1] for values in features.values()]
        statistics = zip(self.feature_mean.split(sizes), self.feature_scale.split(sizes), strict=True)
        for name, (mean, scale) in zip(features, statistics, strict=True):
            if len(values := features[name][present[name]]):
                mean.copy_(values.mean(0))
                scale.copy_(values.std(0, correction=0).clamp(min=MIN_FEATURE_STD) * sum(sizes) ** 0.5)

    def standardize_features(self, features: NamedTensors, present: NamedTensors) -> Tensor:
        matrix = torch.cat(list(features.values()), dim=1)
        is_present = torch.cat([present[name][:, None].expand_as(features[name]) for name in features], dim=1)
        return (matrix - self.feature_mean) / self.feature_scale * is_present


@torch.no_grad()
def _compute_statistics(vectors: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the mean [size] of `vectors` [samples, size], and the scale [] that gives them a mean length of 1."""
    mean = vectors.mean(0)
    return mean, (vectors - mean).norm(dim=1).mean().clamp(min=MIN_FEATURE_SCALE)


class ExtraStandardizer(nn.Module):
    """Standardizes the features of one extra modality as those of a tower. Only an image's are normalized first."""

    def __init__(self, size: int, is_image: bool) -> None:
        super().__init__()
        self.size = size
        self.is_image = is_image
        self.mean = nn.Buffer(torch.zeros(size))
        self.scale = nn.Buffer(torch.ones(1))

    def _normalize_values(self, values: Tensor) -> Tensor:
        return F.normalize(values, dim=1) if self.is_image else values

    def fit_standardization(self, values: Tensor) -> None:
        if len(values):
            self.mean[:], self.scale[:] = _compute_statistics(self._normalize_values(values))

    def forward(self, values: Tensor, is_present: Tensor) -> Tensor:
        return (self._normalize_values(values) - self.mean) / self.scale * is_present[:, None]


class DualEncoderHead(ProbeHead):
    """One Linear on [t + v, t, v], where t and v are the standardized outputs of two aligned towers.

    The weights on t + v are shared, so training texts also teach the classifier about images. For towers that are not
    aligned, `feature_size` has the size of each, and the Linear is on [t, v]. The extra modalities follow, and each
    extra image is also a term of t + v.
    """

    def __init__(self, feature_size: int | tuple[int, ...], class_count: int) -> None:
        super().__init__()
        self.is_aligned = isinstance(feature_size, int)
        self.feature_sizes = (feature_size, feature_size) if isinstance(feature_size, int) else feature_size
        self.feature_mean = nn.Buffer(torch.zeros(2, max(self.feature_sizes)))  # A smaller mean is padded with zeros.
        self.feature_scale = nn.Buffer(torch.ones(2, 1))
        self.classifier = nn.Linear(sum(self.feature_sizes) + self.is_aligned * self.feature_sizes[0], class_count)
        self.extras = cast(dict[str, ExtraStandardizer], nn.ModuleDict())
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def add_extra_modalities(self, schema: ExtraSchema) -> None:
        if not schema:
            return
        self.extra_schema = schema
        for modality in schema.modalities:
            is_image = modality != FEATURES
            standardizer = ExtraStandardizer(self.feature_sizes[1] if is_image else schema.feature_size, is_image)
            self.extras[modality.name] = standardizer.to(self.feature_mean.device)
            self.classifier.in_features += standardizer.size
        self.classifier.weight = nn.Parameter(
            self.classifier.weight.new_zeros(self.classifier.out_features, self.classifier.in_features)
        )

    def _select_tower_features(self, features: NamedTensors) -> NamedTensors:
        return {name: values for name, values in features.items() if name not in self.extras}

    @torch.no_grad()
    def fit_standardization(self, features: NamedTensors, present: NamedTensors) -> None:
        """Each tower's outputs are scaled to length 1, and then get a mean of zero and a mean length of 1."""
        for tower_index, name in enumerate(self._select_tower_features(features)):
            if len(unit_vectors := F.normalize(features[name][present[name]], dim=1)):
                mean, self.feature_scale[tower_index] = _compute_statistics(unit_vectors)
                self.feature_mean[tower_index, : len(mean)] = mean
        for name, standardizer in self.extras.items():
            standardizer.fit_standardization(features[name][present[name]])

    def standardize_features(self, features: NamedTensors, present: NamedTensors) -> Tensor:
        standardized = self._standardize_towers(self._select_tower_features(features), present)
        extra_blocks = [standardizer(features[name], present[name]) for name, standardizer in self.extras.items()]
        return torch.cat([standardized, *extra_blocks], dim=1) if extra_blocks else standardized

    def _standardize_towers(self, features: NamedTensors, present: NamedTensors) -> Tensor:
        """Returns [t, v] as [samples, sum(feature_sizes)], with zeros for a tower that did not run."""
        if not self.is_aligned:
            blocks = []
            for index, (name, size) in enumerate(zip(features, self.feature_sizes, strict=True)):
                centered = F.normalize(features[name], dim=1) - self.feature_mean[index, :size]
                blocks.append(centered / self.feature_scale[index] * present[name][:, None])
            return torch.cat(blocks, dim=1)
        unit_vectors = F.normalize(torch.stack(list(features.values()), dim=1), dim=2)
        is_present = torch.stack([present[name] for name in features], dim=1)
        return ((unit_vectors - self.feature_mean) / self.feature_scale * is_present[:, :, None]).flatten(1)

    def compute_column_weights(self) -> Tensor:
        if not self.is_aligned:
            return self.classifier.weight
        sizes = [self.feature_sizes[0], *self.feature_sizes, *(extra.size for extra in self.extras.values())]
        shared_weight, *own_weights = self.classifier.weight.split(sizes, dim=1)
        is_shared = [True, True, *(extra.is_image for extra in self.extras.values())]
        weights = [shared_weight + own if shares else own for own, shares in zip(own_weights, is_shared, strict=True)]
        return torch.cat(weights, dim=1)


def build_default_head(backbone: Backbone, class_count: int) -> Head:
    """Returns an untrained head on the outputs of all of the backbone's towers."""
    if backbone.pooler is not None:
        return PoolerHead(backbone.pooler, class_count)
    output_sizes = [tower.output_size for tower in backbone.towers]
    if backbone.is_pair:
        return DualEncoderHead(tuple(output_sizes), class_count)
    if len(output_sizes) == 2 and output_sizes[0] == output_sizes[1]:
        return DualEncoderHead(output_sizes[0], class_count)
    return LinearHead(sum(output_sizes), class_count)
