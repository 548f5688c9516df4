"""A kernel regression from one tower's features to class scores."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# The kernel is exp(-KERNEL_GAMMA |x - y|²). The readout has a mean length of 1, as have all layer features jointly.
KERNEL_GAMMA = 0.25
MIN_BLOCK_SCALE = 1e-3  # A block of features that is constant in training would otherwise be divided by zero.


class KernelRegressor(nn.Module):
    """Predicts class scores for one tower's features, from their Gaussian similarities to the stored landmarks.

    The features are the tower's readout of `readout_size` values, followed by blocks of `block_size` values, one for
    each tapped layer. The landmarks are standardized features of training samples. Without any, the scores are zero.
    """

    landmarks: Tensor  # [landmarks, feature size]
    coefficients: Tensor  # [landmarks, classes]
    scoring_dtype = torch.float32

    def __init__(self, readout_size: int, block_size: int, block_count: int, class_count: int) -> None:
        super().__init__()
        self._block_sizes = [readout_size, *[block_size] * block_count]
        feature_size = sum(self._block_sizes)
        self.feature_mean = nn.Buffer(torch.zeros(feature_size))
        self.feature_scale = nn.Buffer(torch.ones(feature_size))
        self.landmarks = nn.Buffer(torch.zeros(0, feature_size))
        self.coefficients = nn.Buffer(torch.zeros(0, class_count))
        self.intercept = nn.Buffer(torch.zeros(class_count))

    def allocate_landmarks(self, landmark_count: int) -> None:
        self.landmarks = self.landmarks.new_zeros(landmark_count, self.landmarks.shape[1])
        self.coefficients = self.coefficients.new_zeros(landmark_count, self.coefficients.shape[1])

    def _normalize_readout(self, features: Tensor) -> Tensor:
        readout_size = self._block_sizes[0]
        return torch.cat([F.normalize(features[:, :readout_size], dim=1), features[:, readout_size:]], dim=1)

    def fit_standardization(self, features: Tensor) -> None:
        """Sets the statistics of `standardize_features` from training `features` [samples, feature size]."""
        features = self._normalize_readout(features)
        self.feature_mean.copy_(features.mean(0))
        blocks = (features - self.feature_mean).split(self._block_sizes, dim=1)
        layer_count = len(blocks) - 1
        for index, (block, scale) in enumerate(zip(blocks, self.feature_scale.split(self._block_sizes), strict=True)):
            mean_length = block.norm(dim=1).mean().clamp(min=MIN_BLOCK_SCALE)
            scale.copy_(mean_length if index == 0 else mean_length * layer_count**0.5)

    def standardize_features(self, features: Tensor) -> Tensor:
        return (self._normalize_readout(features) - self.feature_mean) / self.feature_scale

    def compute_similarities(self, standardized: Tensor) -> Tensor:
        """Returns the kernel between `standardized` [samples, feature size] and the landmarks: [samples, landmarks]."""
        landmarks = self.landmarks.to(standardized.dtype)
        # Squaring the landmarks first would copy them, which for one sample takes twenty times as long as the product.
        squared_norms = torch.linalg.vector_norm(landmarks, dim=1).square()
        squared_distances = torch.addmm(squared_norms, standardized, landmarks.T, alpha=-2)
        squared_distances += standardized.square().sum(1, keepdim=True)
        return squared_distances.mul_(-KERNEL_GAMMA).exp_()

    def create_untrained_copy(self) -> "KernelRegressor":
        readout_size, *block_sizes = self._block_sizes
        return KernelRegressor(readout_size, max(block_sizes, default=0), len(block_sizes), len(self.intercept))

    def forward(self, features: Tensor) -> Tensor:
        """Returns the scores [samples, classes], which estimate the classes' probabilities."""
        if not len(self.landmarks):
            return self.intercept.expand(features.shape[0], -1)
        similarities = self.compute_similarities(self.standardize_features(features).to(self.scoring_dtype))
        return (similarities @ self.coefficients.to(self.scoring_dtype)).float() + self.intercept


class TableKernelRegressor(KernelRegressor):
    """For the encoded feature columns, whose length is information."""

    # With few columns the kernel has a low rank, and the sum cancels coefficients in the thousands.
    scoring_dtype = torch.float64

    def __init__(self, size: int, class_count: int) -> None:
        super().__init__(size, 0, 0, class_count)

    def _normalize_readout(self, features: Tensor) -> Tensor:
        return features
