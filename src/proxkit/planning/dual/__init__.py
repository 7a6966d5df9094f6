"""Dual points of any sum of convex functions, whichever solver found the primal point."""
