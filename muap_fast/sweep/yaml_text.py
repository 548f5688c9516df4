"""Parses YAML into dicts, lists and strings, with limits on size and depth."""

from io import BytesIO
from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from muap_fast.errors import ConfigError
from muap_fast.storage.files import MAX_NESTING_DEPTH, read_bytes

MAX_FILE_BYTES = 2**18
MAX_VALUE_COUNT = 100_000  # with every alias expanded


class _TextLoader(yaml.BaseLoader):
    """Leaves every scalar a string, because YAML's implicit types make `1e-3` a string, `no` false and `010` eight."""

    def __init__(self, stream: BytesIO) -> None:
        super().__init__(stream)
        self._depth = 0
        self._value_counts: dict[yaml.Node, int] = {}

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        if self._depth > MAX_NESTING_DEPTH:
            raise ConfigError(f"it is nested more than {MAX_NESTING_DEPTH} levels deep")
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if isinstance(node, yaml.CollectionNode) and node not in self._value_counts:
            children = chain.from_iterable(node.value) if isinstance(node, yaml.MappingNode) else node.value
            self._value_counts[node] = 1 + sum(self._value_counts.get(child, 1) for child in children)
            if self._value_counts[node] > MAX_VALUE_COUNT:
                raise ConfigError(f"with its aliases expanded, it has more than {MAX_VALUE_COUNT:,} values")
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        """Rejects a repeated key and a key without a value. A quoted '' is a value."""
        mapping = super().construct_mapping(node, deep)
        seen_keys = set()
        for key_node, value_node in node.value:
            line_number = key_node.start_mark.line + 1
            if key_node.value in seen_keys:
                raise ConfigError(f"line {line_number} gives {key_node.value} a second time")
            if isinstance(value_node, yaml.ScalarNode) and not value_node.value and not value_node.style:
                raise ConfigError(f"line {line_number} gives {key_node.value} no value")
            seen_keys.add(key_node.value)
        return mapping


def read_yaml(path: Path) -> Any:
    content = read_bytes(path, MAX_FILE_BYTES, ConfigError)
    try:
        return yaml.load(BytesIO(content), _TextLoader)
    except (ConfigError, yaml.YAMLError) as error:
        single_line = " ".join(str(error).split())
        raise ConfigError(f"{path}: {single_line}") from None
