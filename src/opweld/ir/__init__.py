"""The data that the compiler passes from stage to stage: sizes, graphs and loops."""
