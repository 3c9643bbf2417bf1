"""Walks over nested arguments, for the code outside this package.

Private APIs:
- `torch.utils._pytree`, which has no public name in every supported release.
"""

from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

__all__ = ["tree_leaves", "tree_map", "tree_map_only"]
