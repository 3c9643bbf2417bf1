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
FLOPS_PER_BYTE = 16
"""What writing a byte costs a CPU."""
DEVICE_FLOPS_FACTOR, DEVICE_BYTE_FACTOR = 256, 8
"""Any other device is taken to compute so much faster, and to find a byte so much dearer beside a FLOP."""
LEAST_CLASSES, CLASSES_PER_FEATURE = 512, 2
"""A linear layer is wide if it has so many outputs, and so many for each of its inputs."""
CLASSES_PER_FEATURE_WITHOUT_A_LOSS, CLASSES_PER_FEATURE_AT_A_BREAK = 4, 8
"""One that widens by no more than this is taken for a part of an MLP, unless a loss shows that it is a head. A graph
break may come in the middle of a gated MLP, which is wider."""
LEAST_LOGITS, DEVICE_LOGITS_FACTOR = 2 * 1024 * 1024, 32
"""A head goes by chunks, and its logits are lazy, if they take this much in float32. On a GPU, so many times more."""
ROWS_PER_FEATURE = 0.5
"""With fewer rows for each of its inputs, a trained head's gradient would be more than twice the size of its logits."""
DYNAMIC_ROWS = 1024
"""A dynamic number of rows is taken to reach this."""
MEASURABLE_SHARE = 0.01
"""The report calls it no gain if a step is spared less than this of its work, and of its memory."""
MEASURABLE_FLOPS, MEASURABLE_BYTES = 1_000_000, 64 * 1024
"""Or less than these, which a call's own overhead hides however small the step is. A CPU takes 10 us for the FLOPs."""
