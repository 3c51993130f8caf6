"""Training. Start at `trainer.py`, whose docstring lists the files on the path of one step."""
