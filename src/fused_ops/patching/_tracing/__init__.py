"""Follows instructions on symbols, to learn which steps they take, and under which guards."""
