"""A primal-dual interior-point method for sums of terms of linear maps, each described by its dual."""
