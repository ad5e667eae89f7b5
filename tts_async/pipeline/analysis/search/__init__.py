"""Clustering of a group's answers, the exact search for attractors, and trajectories' paths through them."""
