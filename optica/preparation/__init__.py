"""Dataset preparation (`optica prepare`): raw videos to a training dataset. See pipeline.py."""
