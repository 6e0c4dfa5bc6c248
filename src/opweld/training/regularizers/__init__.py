"""Penalties on the loss and constraints after the optimizer. Users import `opweld.regularizers`."""
