"""Decides when a region gets another plan, and which plan runs."""
