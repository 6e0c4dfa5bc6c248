"""Gradients, and what a forward keeps for them."""
