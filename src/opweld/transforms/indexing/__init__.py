"""Rewrites of gathers and scatters."""
