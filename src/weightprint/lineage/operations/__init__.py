"""Naming what was done to a model, from the differences between its matrices and another's."""
