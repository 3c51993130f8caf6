"""Training objectives: each maps a model and a micro-batch of samples to its losses."""
