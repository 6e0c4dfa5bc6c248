"""Ops that steer the compiler, or that hand work to code from outside it."""
