"""What checks, shows and runs compiled models: `verify`, the demo and exported files."""
