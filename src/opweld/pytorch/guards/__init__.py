"""Accounts for the Python around the tensors: what a trace read, and what it wrote.

`watcher` sees each instruction of the traced code with its operands. `ledger` lists the places that
were read, which `guard` checks before each call. `journal` lists the writes, which are undone after
the trace and repeated after each call. Whatever these cannot account for ends the trace.
"""
