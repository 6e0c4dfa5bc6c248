"""From a graph of primitives to stages."""
