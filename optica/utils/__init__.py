"""Shared infrastructure: the file system, model storage, the hub, devices and progress."""
