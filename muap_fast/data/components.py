"""Connected components of samples or images."""

import numpy as np
import scipy  # It loads each submodule on first use, so prediction does not wait for them.


def label_components(node_count: int, edges: np.ndarray) -> np.ndarray:
    """Returns each node's component index, int64 [node_count], in the undirected graph of `edges`, int [2, edges].

    Components are numbered from 0, in the order of their first nodes.
    """
    graph = scipy.sparse.coo_array((np.ones(edges.shape[1], bool), tuple(edges)), shape=(node_count, node_count))
    _, component_indices = scipy.sparse.csgraph.connected_components(graph, directed=False)
    return component_indices.astype(np.int64)
