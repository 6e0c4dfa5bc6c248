"""From stages to the groups that each become a kernel."""
