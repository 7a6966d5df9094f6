"""Stationary points of a smooth loss plus a folded concave penalty, along a path."""
