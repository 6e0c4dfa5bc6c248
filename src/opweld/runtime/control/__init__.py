"""Branches and loops, whose bodies are drivers of their own."""
