"""Smooth losses with a penalty that ties coefficients into clusters: sorted L1 and the fused lasso."""
