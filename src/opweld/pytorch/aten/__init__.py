"""Lowerings of ATen ops, one file for each family. Importing a file fills in the table."""
