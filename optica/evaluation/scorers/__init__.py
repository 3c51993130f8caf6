"""Per-frame quality scorers."""
