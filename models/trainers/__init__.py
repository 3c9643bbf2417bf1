"""Whole training scripts, unedited: in eager, with stock and under `python -m lazybwd`. The scripts are in `jobs/`."""
