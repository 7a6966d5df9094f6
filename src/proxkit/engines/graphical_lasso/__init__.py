"""The graphical lasso: block coordinate ascent on its dual, for each connected component."""
