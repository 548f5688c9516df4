"""Finds cells that join several labels, by whether the components of a label occur in other labels too."""

import re
import shlex
from collections import Counter
from collections.abc import Collection, Iterator, Mapping

from muap_fast.data.readers.labels.normalization import is_number

# Class names rarely contain these, so they are evidence by themselves.
LIST_SEPARATORS = (",", ";", "|", "#", "\uff0c", "\uff1b", "\uff5c", "\u3001", "\u060c", "\n")
# Class names often contain these, as `hot dog` and `t-shirt` do.
_WORD_SEPARATORS = (" and ", " or ", " y ", " et ", " und ", " и ", "和", "-", "_", " ")
_PUNCTUATION = re.compile(r"""[^\w\s'"()\[\]{}.%-]+""")
MAX_SEPARATOR_COUNT = 16
MIN_CLASS_SHARE = 0.05  # Weak evidence in a smaller share of the labels is coincidence.


def _split_names(names: Collection[str], separator: str) -> dict[str, list[str]]:
    """Returns the components of each of `names` that `separator` splits into at least two, unlike `C#` and `C++`."""
    components_by_name = {}
    for name in names:
        if separator in name:
            components = list(filter(None, map(str.strip, name.split(separator))))
            if len(components) > 1:
                components_by_name[name] = components
    return components_by_name


def _list_candidate_separators(names: Collection[str]) -> list[str]:
    punctuation_counts = Counter(punctuation for name in names for punctuation in _PUNCTUATION.findall(name))
    frequent_punctuation = [punctuation for punctuation, _ in punctuation_counts.most_common(MAX_SEPARATOR_COUNT)]
    return list(dict.fromkeys([*LIST_SEPARATORS, *frequent_punctuation, *_WORD_SEPARATORS]))


class _SeparatorEvidence:
    """Evaluates whether `separator` joins several labels in the names of the training split's `name_counts`.

    A *compound* is a name that `separator` splits. The more common `separator` is in class names, the more evidence
    a compound needs to count as joined.
    """

    def __init__(self, name_counts: Mapping[str, int], separator: str) -> None:
        self._name_counts = name_counts
        self._separator = separator
        self._is_list_separator = separator[0] in LIST_SEPARATORS and len(set(separator)) == 1
        self._components = {
            name: [component.casefold() for component in components]
            for name, components in _split_names(name_counts, separator).items()
        }
        # The number of compounds with each component, and the number of rows that have it as their entire label.
        self._compound_counts = Counter(item for components in self._components.values() for item in set(components))
        self._row_counts = {name.casefold(): count for name, count in name_counts.items()} if self._components else {}

    def find_joined_names(self) -> list[str]:
        if not self._components:
            return []
        if self._has_tag_sets():
            return list(self._components)

        # Every component of these compounds is also a label.
        composed = [name for name in self._components if all(self._get_frequency_ratios(name))]
        # A combination of labels is rarer than its components. A class such as `blue-green` is about as frequent.
        rare = [name for name in composed if min(self._get_frequency_ratios(name)) >= 2]
        if self._separator == "-":
            return self._select_if_typical([name for name in rare if not self._has_number(name)])  # 1-2 is a range
        if self._separator in _WORD_SEPARATORS:
            return self._select_if_typical(composed)
        if composed and self._is_list_separator:
            return composed
        if composed and (rare or 4 * len(composed) >= len(self._components)):
            return self._select_if_typical(composed) if all(map(self._has_number, composed)) else composed

        reused = [name for name in self._components if self._has_reused_components(name)]
        is_conclusive = self._is_list_separator and self._separator != ","
        if is_conclusive and any(any(self._get_frequency_ratios(name)) for name in reused):
            return reused
        return self._select_if_typical(reused)

    def _has_tag_sets(self) -> bool:
        """Whether most compounds are another plus one of a few components, as `clear road water` is `clear water`."""
        if 2 * len(self._compound_counts) > len(self._components):
            return False
        tag_sets = set(map(frozenset, self._components.values()))
        extension_count = sum(any(tags - {tag} in tag_sets for tag in tags) for tags in tag_sets)
        return 3 * extension_count > 2 * len(tag_sets)

    def _get_frequency_ratios(self, name: str) -> list[float]:
        """Returns each component's row count as a label, which may be 0, divided by the row count of `name`."""
        return [self._row_counts.get(component, 0) / self._name_counts[name] for component in self._components[name]]

    def _has_number(self, name: str) -> bool:
        return any(map(is_number, self._components[name]))

    def _select_if_typical(self, names: list[str]) -> list[str]:
        """Returns `names` if they are most of the compounds and a significant share of all labels, and else []."""
        is_majority = 2 * len(names) > len(self._components)
        return names if is_majority and len(names) >= MIN_CLASS_SHARE * len(self._name_counts) else []

    def _has_reused_components(self, name: str) -> bool:
        """Whether enough components of `name` occur as labels or in other compounds."""
        components = self._components[name]
        is_number_list = self._is_list_separator and all(map(is_number, components))
        if ">" in self._separator or (self._has_number(name) and not is_number_list):
            return False  # Men > Shoes, Room #1, 3+4
        ratios = self._get_frequency_ratios(name)
        is_reused = [component in self._row_counts or self._compound_counts[component] > 1 for component in components]
        if self._separator == "+" or (self._separator == "," and re.search(",[ _]", name)):  # Paris, France
            return any(ratios) or all(is_reused)
        if self._is_list_separator:
            return any(is_reused)
        min_ratio = 2 if self._name_counts[name] <= 2 else 10
        is_rare_extension = max(ratios) >= min_ratio  # one `cat/indoor` and many `cat`
        return is_rare_extension or (any(ratios) and all(is_reused))


def detect_label_separator(names: Collection[str]) -> str | None:
    """Returns the list separator that splits at least two of the training split's `names`, all into other `names`."""
    for separator in LIST_SEPARATORS:
        components_by_name = _split_names(names, separator)
        components = set[str]().union(*components_by_name.values())
        has_decimal_commas = separator == "," and all(map(is_number, components))
        if len(components_by_name) > 1 and components.issubset(names) and not has_decimal_commas:
            return separator
    return None


def detect_class_separator(names: Collection[str], classes: Collection[str]) -> str | None:
    """Returns the list separator that splits one of `names` into an adapter's `classes`, and splits none of those."""
    for separator in LIST_SEPARATORS:
        component_lists = _split_names(names, separator).values()
        joins_classes = any(set(components).issubset(classes) for components in component_lists)
        if joins_classes and not _split_names(classes, separator):
            return separator
    return None


def _format_separator_hint(separator: str, multilabel: bool) -> str:
    quoted_separator = shlex.quote(separator)
    if quoted_separator == separator:
        quoted_separator = f"'{separator}'"
    if multilabel:
        split_flags = f"--label-separator {quoted_separator}"
        keep_flag = "--label-spelling keep"
    else:
        split_flags = f"--task multilabel --label-separator {quoted_separator}"
        keep_flag = "--task multiclass"
    return f"These look like several labels. To split them, pass {split_flags}; else pass {keep_flag}"


def find_joined_labels(
    name_counts: Mapping[str, int], multilabel: bool, is_unsplit: bool
) -> Iterator[tuple[list[str], str]]:
    """Yields, for each separator, the names in `name_counts` that it appears to join, with a hint.

    `is_unsplit` means that the task is multi-label but no cell has two labels. The first separator that splits any
    name is then reported without further evidence.
    """
    reported_names: set[str] = set()
    for separator in _list_candidate_separators(name_counts):
        if is_unsplit and not reported_names and separator not in ("-", "_"):
            joined_names = list(_split_names(name_counts, separator))
        else:
            joined_names = _SeparatorEvidence(name_counts, separator).find_joined_names()
        new_names = [name for name in joined_names if name not in reported_names]
        if new_names:
            reported_names.update(new_names)
            yield new_names, _format_separator_hint(separator, multilabel)
