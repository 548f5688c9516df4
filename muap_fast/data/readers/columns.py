"""Finds the columns of each role (id, image, text, feature, label, split, group), ignoring case and spacing."""

from collections.abc import Container, Mapping, Sequence
from pathlib import PurePath
from typing import NamedTuple

from muap_fast.config.data import TableOptions, get_column_names, parse_feature_column
from muap_fast.data.bad_rows import truncate_middle
from muap_fast.data.readers.file_names import IMAGE_NAME
from muap_fast.data.readers.profile import UNUSED, TableProfile
from muap_fast.errors import DataError

# The column of each role, unless a flag names another. The second names are those of the benchmarks.
DEFAULT_NAMES: dict[str, tuple[str, ...]] = {
    "id": ("id", "image_id"),
    "split": ("split",),
    "group": (),
    "text": ("text", "plots"),
    "label": ("label", "labels"),
    "image": ("image", "img"),
    "feature": (),
}
MODALITY_ROLES = frozenset({"image", "text"})
OPTIONAL_ROLES = frozenset({"label", "group"})  # A test table may omit these columns even if a flag names them.
MAX_LISTED_COLUMNS = 20
MAX_LISTED_NAME_LENGTH = 40

# By role, the column names to try before the default ones, such as those that an adapter was trained on.
type PreferredColumns = Mapping[str, str | Sequence[str]]


class Column(NamedTuple):
    """A column to search for. The text, image, feature and label roles may have several."""

    role: str
    candidate_names: tuple[str, ...] = ()  # normalized; the first that the table has is used
    explicit_name: str | None = None  # as written in a flag or in the table; None for a default column


class _NameMatch(NamedTuple):
    name: str  # normalized
    field_path: tuple[str, ...]  # `data.text` may be the field `text` of the column `data`


def normalize_name(name: str) -> str:
    return "_".join(name.casefold().split())


def _match_name(column: Column, normalized_names: Container[str]) -> _NameMatch | None:
    """Matches the first of `column.candidate_names` that has a dotted prefix in `normalized_names`."""
    for candidate in column.candidate_names:
        components = candidate.split(".")
        for prefix_length in range(len(components), 0, -1):
            prefix = ".".join(components[:prefix_length])
            if prefix in normalized_names:
                return _NameMatch(prefix, tuple(components[prefix_length:]))
    return None


def _make_explicit_columns(role: str, names: Sequence[str]) -> list[Column]:
    return [Column(role, (normalize_name(name),), name) for name in names]


def _require_usable_feature(name: str, roles: Sequence[str]) -> None:
    """Raises if the column `name` is a feature although another of its `roles` rules that out."""
    if "feature" not in roles:
        return
    if "label" in roles:
        raise DataError(f"the feature column {name!r} holds the labels, which the model must not read: leave it out")
    if "image" in roles:
        raise DataError(f"the feature column {name!r} is also an image column: leave it out of --feature-column")


class ColumnResolver:
    """Matches the requested columns to the header of the table `table_name`.

    `preferred_columns` apply to the roles for which `options` names no column, and the table need not have them. With
    a `profile`, the format readers also read the unused columns.
    """

    def __init__(
        self,
        table_name: str,
        options: TableOptions,
        preferred_columns: PreferredColumns,
        profile: TableProfile | None = None,
    ) -> None:
        self.table_name = table_name
        self.profile = profile
        self.requested_columns: list[Column] = []
        # `resolve_names` fills these two.
        self.matched_names: dict[Column, str] = {}  # normalized
        self.field_paths: dict[Column, tuple[str, ...]] = {}
        # Each replaces the preferred columns of its role if the table has none of them.
        self._fallback_columns: list[Column] = []
        for role, default_names in DEFAULT_NAMES.items():
            if role == "image" and PurePath(table_name).name.lower().startswith("metadata."):
                default_names += ("file_name",)  # Hugging Face's imagefolder
            setting = getattr(options, f"{role}_column", None)
            preferred_names = get_column_names(preferred_columns.get(role))
            if role == "feature":
                names = [parse_feature_column(name)[0] for name in get_column_names(setting)]
                self.requested_columns += _make_explicit_columns(role, names)
            elif setting is not None:
                self.requested_columns += _make_explicit_columns(role, get_column_names(setting))
            elif len(preferred_names) > 1:
                self.requested_columns += _make_explicit_columns(role, preferred_names)
                self._fallback_columns.append(Column(role, default_names))
            else:
                self.requested_columns.append(Column(role, (*map(normalize_name, preferred_names), *default_names)))

    def find_indices(self, names: Sequence[str]) -> dict[Column, int]:
        """Returns the index in `names` of each requested column that is present."""
        index_by_name = {normalize_name(name): index for index, name in enumerate(names)}
        indices = {}
        for column in self.requested_columns:
            if match := _match_name(column, index_by_name):
                indices[column] = index_by_name[match.name]
        return indices

    def record_unused_columns(self, names: Sequence[str]) -> dict[Column, int]:
        """Adds the `names` that have no role to the profile, and returns their indices."""
        if self.profile is None:
            return {}
        used_indices = set(self.find_indices(names).values())
        unused = {name: index for index, name in enumerate(names) if index not in used_indices and name.strip()}
        self.profile.unused_columns |= dict.fromkeys(unused)
        return {Column(UNUSED, explicit_name=name): index for name, index in unused.items()}

    def is_discarded(self, column: Column) -> bool:
        """Whether the profile needs no further cells of `column`."""
        if self.profile is None or column.role != UNUSED:
            return False
        return column.explicit_name in self.profile.discarded_columns

    def has_modality(self, names: Sequence[str]) -> bool:
        return any(column.role in MODALITY_ROLES for column in self.find_indices(names))

    def is_complete(self, names: Sequence[str]) -> bool:
        """Whether adding to `names` could neither change the result of `resolve_names` nor add an id column."""
        indices = self.find_indices(names)
        return all(
            column in indices
            for column in self.requested_columns
            if column.explicit_name or column.role == "id" or column.role in MODALITY_ROLES
        )

    def find_duplicate_name(self, names: Sequence[str]) -> str | None:
        """Returns the name of a requested column that occurs twice in `names`."""
        normalized_names = [normalize_name(name) for name in names]
        for index in self.find_indices(names).values():
            if normalized_names.count(normalized_names[index]) > 1:
                return names[index]
        return None

    def resolve_header(self, header: Sequence[str]) -> dict[Column, int]:
        """Like `resolve_names`, for a format with a fixed `header`. The result includes the columns to profile."""
        indices = self.resolve_names(header)
        if duplicate_name := self.find_duplicate_name(header):
            raise DataError(f"{self.table_name} has two columns named {truncate_middle(duplicate_name)!r}: rename one")
        if self.profile is not None:
            self.profile.header = list(header)
        return indices | self.record_unused_columns(header)

    def resolve_names(self, names: Sequence[str], field_names: Sequence[str] = ()) -> dict[Column, int]:
        """Like `find_indices`, but raises DataError if a required column is missing, and records the matches.

        Error messages list `field_names` instead of `names`, if there are any.
        """
        self._apply_fallback_columns(names)
        indices = self.find_indices(names)
        listed_names = (field_names or names)[:MAX_LISTED_COLUMNS]
        listing = ", ".join(repr(truncate_middle(name, MAX_LISTED_NAME_LENGTH)) for name in listed_names)
        self._require_any_modality(names, indices, listing)
        self._require_columns(names, indices, listing)
        normalized_names = set(map(normalize_name, names))
        roles_by_match: dict[_NameMatch, list[str]] = {}
        for column in indices:
            if match := _match_name(column, normalized_names):
                roles_by_match.setdefault(match, []).append(column.role)
                self.matched_names[column] = match.name
                if match.field_path:
                    self.field_paths[column] = match.field_path
        for match, roles in roles_by_match.items():
            _require_usable_feature(".".join([match.name, *match.field_path]), roles)
        return indices

    def _apply_fallback_columns(self, names: Sequence[str]) -> None:
        for fallback in self._fallback_columns:
            if not any(column.role == fallback.role for column in self.find_indices(names)):
                other_columns = [column for column in self.requested_columns if column.role != fallback.role]
                self.requested_columns = [fallback, *other_columns]

    def _require_any_modality(self, names: Sequence[str], indices: Mapping[Column, int], listing: str) -> None:
        """Raises if the table has no image or text column. `_require_columns` reports those that a flag names."""
        modality_columns = [column for column in self.requested_columns if column.role in MODALITY_ROLES]
        if any(column in indices or column.explicit_name for column in modality_columns):
            return
        if not modality_columns and any(column.role == "feature" for column in self.requested_columns):
            return
        if any(IMAGE_NAME.fullmatch(name.strip()) for name in names):
            raise DataError(
                f"{self.table_name} has no header: it starts with {listing}. Add a first line that names the columns, "
                "such as image,text,label"
            )
        expected_roles = {column.role for column in modality_columns}
        if len(expected_roles) == 1:
            (role,) = expected_roles
            (ignored_role,) = MODALITY_ROLES - expected_roles
            raise DataError(
                f"{self.table_name} has no {role} column, and {ignored_role}s are not read; it has {listing}. "
                f"Name it with --{role}-column NAME"
            )
        raise DataError(
            f"{self.table_name} has neither an image nor a text column; it has {listing}. Name the columns with "
            "--image-column and --text-column. If that is a sample, add a header above it"
        )

    def _require_columns(self, names: Sequence[str], indices: Mapping[Column, int], listing: str) -> None:
        """Raises if a column that a flag names is missing, or if an unused column may hold a missing modality."""
        present_roles = {column.role for column in indices}
        used_names = {normalize_name(names[index]) for index in indices.values()}
        unused_names = set(map(normalize_name, names)) - used_names - {"", "split"}
        missing_columns = [column for column in self.requested_columns if column not in indices]
        missing_columns.sort(key=lambda column: (not column.explicit_name, column.role))
        for role, _, explicit_name in missing_columns:
            is_optional = role in OPTIONAL_ROLES and role not in present_roles
            if explicit_name and not is_optional:
                raise DataError(
                    f"{self.table_name} has no column {explicit_name!r} (--{role}-column); it has {listing}"
                )
            if role in MODALITY_ROLES and unused_names:
                raise DataError(
                    f"{self.table_name} has no {role} column; it has {listing}. Name it with --{role}-column NAME, "
                    f"or pass --{role}-column '' if there is none"
                )
