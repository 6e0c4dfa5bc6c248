"""Saved steps: the file, and the step that runs from it."""
