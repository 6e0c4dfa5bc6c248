"""Runs compiled programs, and says what they hold."""
