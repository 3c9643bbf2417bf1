"""How much a compile that nothing forces must gain. Sizes are in bytes."""

LEAST_SAVED, LEAST_SHARE = 32 * 1024, 0.03
"""A later plan must save this much, and this share of what is saved now."""
SMALLEST_ADDED = 32 * 1024
"""A smaller gradient, such as a bias's, is left for autograd to add, so the kernel that makes it is compiled once."""
LEAST_ADDED = 256 * 1024
"""The gradients that are added in place must come to this much, and to `LEAST_SHARE` of what the plan saves."""
SMALLEST_STAGE = 256 * 1024
"""A stage is filled with gradients or with saved tensors up to this size, or up to `STAGE_SHARE` of them all."""
STAGE_SHARE = 1 / 16
