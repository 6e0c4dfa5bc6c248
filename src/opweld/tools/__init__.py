"""What stands on top of the compiler: `verify`, the demo and the command line."""
