"""Conversion of a sum of functions to the standard form of the interior-point method."""
