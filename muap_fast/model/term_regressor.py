"""A linear regression from the TF-IDF vector of a whole text to class scores."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from muap_fast.modalities.terms import TermVectorizer
from muap_fast.model.sparse_matrix import DeviceSparseMatrix


class TermRegressor(nn.Module):
    """It starts without terms. `allocate_terms` sizes the buffers, which must be filled before any text is scored."""

    idf: Tensor  # [terms]
    coefficients: Tensor  # [terms, classes]

    def __init__(self, class_count: int) -> None:
        super().__init__()
        self.terms: tuple[str, ...] = ()
        self.idf = nn.Buffer(torch.zeros(0))
        self.coefficients = nn.Buffer(torch.zeros(0, class_count))
        self.intercept = nn.Buffer(torch.zeros(class_count))
        self._vectorizer: TermVectorizer | None = None

    def allocate_terms(self, terms: Sequence[str]) -> None:
        self.terms = tuple(terms)
        self.idf = self.idf.new_zeros(len(terms))
        self.coefficients = self.coefficients.new_zeros(len(terms), len(self.intercept))
        self._vectorizer = None

    def score_texts(self, texts: Sequence[str]) -> Tensor:
        """Returns the scores [texts, classes]. The terms are counted on the host, and multiplied on the device."""
        if self._vectorizer is None:
            self._vectorizer = TermVectorizer(self.terms, self.idf.cpu().numpy())
        vectors = DeviceSparseMatrix(self._vectorizer.vectorize_texts(texts), self.coefficients.device)
        return vectors @ self.coefficients + self.intercept

    def forward(self, vectors: Tensor) -> Tensor:
        """Returns the same scores from dense TF-IDF `vectors` [texts, terms], as an export receives them."""
        return vectors @ self.coefficients + self.intercept
