"""Values and counters that every layer shares."""
