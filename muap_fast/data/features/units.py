"""The units of measurement that a number may have. Imports nothing, because an export ships a copy of this file."""

# Each group has the lowercase units of one dimension, with their sizes in a common unit.
_SIZES_BY_DIMENSION: dict[str, dict[str, float]] = {
    "mass": {"mg": 1e-3, "g": 1, "kg": 1e3, "kgs": 1e3, "oz": 28.349523125, "lb": 453.59237, "lbs": 453.59237},
    "length": {"mm": 1e-3, "cm": 1e-2, "m": 1, "km": 1e3, "in": 0.0254, "ft": 0.3048, "mi": 1609.344},
    "volume": {"ml": 1e-3, "cl": 1e-2, "l": 1},
    "data": {"kb": 1e3, "mb": 1e6, "gb": 1e9, "tb": 1e12},
    "time": {"ms": 1e-3, "s": 1, "sec": 1, "min": 60, "h": 3600, "day": 86_400, "days": 86_400},
    "frequency": {"hz": 1, "khz": 1e3, "mhz": 1e6, "ghz": 1e9},
    "power": {"w": 1, "kw": 1e3},
    "speed": {"km/h": 1, "mph": 1.609344},
    **{unit: {unit: 1} for unit in ("v", "mah", "kwh", "kcal", "rpm", "°c", "°f")},
}
UNIT_DIMENSIONS = list(_SIZES_BY_DIMENSION.values())
MEASUREMENT_UNITS = {unit: sizes for sizes in UNIT_DIMENSIONS for unit in sizes}


def find_conversion_factor(source_unit: str, target_unit: str) -> float | None:
    """Returns the size of `source_unit` in `target_unit`, or None if they differ in dimension or in currency."""
    if source_unit == target_unit:
        return 1.0
    sizes = MEASUREMENT_UNITS.get(source_unit, {})
    return sizes[source_unit] / sizes[target_unit] if target_unit in sizes else None
