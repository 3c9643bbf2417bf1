"""The products of compiling: plans, variants and what describes them. None changes once it is built."""
