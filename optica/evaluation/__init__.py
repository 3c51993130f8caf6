"""The paper's metrics for models and VAEs, and reports of them. See evaluator.py."""
