"""`make gpu-check`: the CUDA tests, accuracy and benchmarks, in parts that can be resumed."""
