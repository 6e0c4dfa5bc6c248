"""Turns a model's Python code into a graph of our ops."""
