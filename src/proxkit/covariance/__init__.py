"""Sparse inverse covariance estimation."""
