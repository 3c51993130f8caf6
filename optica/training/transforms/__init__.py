"""In-place changes to a model before training: activation checkpointing, FP8 and LoRA."""
