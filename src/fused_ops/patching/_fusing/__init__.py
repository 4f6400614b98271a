"""Finds operators among steps by their values, and puts them in the steps' place."""
