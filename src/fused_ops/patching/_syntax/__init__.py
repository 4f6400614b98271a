"""Reads, cuts and compiles Python code. Nothing here knows of tensors."""
