"""Differences between the required library releases and the older ones on GPU images that run a bare checkout."""

from typing import Any


def set_inverse_strength(regression: Any, inverse_strength: float) -> Any:
    """Sets the C of a scikit-learn `LogisticRegression`, and returns it. Release 1.10 takes `alpha` = 1 / C."""
    if hasattr(regression, "alpha"):
        return regression.set_params(alpha=1 / inverse_strength)
    return regression.set_params(C=inverse_strength)
