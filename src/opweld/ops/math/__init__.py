"""Composites on numbers: pointwise functions, statistics, contractions and random draws."""
