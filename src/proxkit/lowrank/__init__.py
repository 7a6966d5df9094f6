"""Low-rank matrices: completion and robust PCA."""
