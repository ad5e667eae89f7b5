"""Estimates, intervals and comparisons from the groups' tallies. The statistical unit is the problem."""
