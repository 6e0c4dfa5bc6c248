"""Passes from graph to graph. `pipeline` lists their order."""
