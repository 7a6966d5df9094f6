"""The prox-linear method for convex functions of nonlinear maps."""
