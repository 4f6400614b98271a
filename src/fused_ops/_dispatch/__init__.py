"""What every operator shares. `operator.py` is the place to start."""
