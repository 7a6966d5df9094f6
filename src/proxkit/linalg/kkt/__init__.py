"""Solvers for the Newton systems of interior-point methods."""
