"""The training step: a model's graph joined with its optimizer and regularizers."""
