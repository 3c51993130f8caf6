"""Measurements of speed and quality. They run from a checkout, and are not installed."""
