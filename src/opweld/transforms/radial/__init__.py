"""Networks that see nothing of an edge but its length, as a force field's filters do."""
