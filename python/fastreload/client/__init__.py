"""Drives an engine from the caller's process."""
