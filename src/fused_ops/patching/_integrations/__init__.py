"""What is particular to one library. None of these files imports its library."""
