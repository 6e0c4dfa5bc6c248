"""From a group of stages to a kernel."""
