"""Checkpoint saving and loading, the run manifest, and the export of the trained pipeline."""
