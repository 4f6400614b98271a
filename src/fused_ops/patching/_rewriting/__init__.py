"""Writes the new source of a module's methods."""
