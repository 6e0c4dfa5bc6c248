"""Compiled models: finding the version that fits a call, and running it."""
