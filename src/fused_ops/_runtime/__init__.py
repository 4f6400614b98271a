"""Loads the compiled library, and meets the PyTorch that is installed."""
