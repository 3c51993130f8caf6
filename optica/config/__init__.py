"""Configuration dataclasses and their parsing. Nothing in this package imports torch."""
