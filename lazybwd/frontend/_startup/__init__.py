"""The directory that `python -m lazybwd` puts on PYTHONPATH. Whatever is in it would shadow the program's modules."""
