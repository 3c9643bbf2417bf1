"""lazybwd's benchmark runner and its workloads. Start with `python -m models --help`."""
