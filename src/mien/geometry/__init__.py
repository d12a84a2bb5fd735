"""Transforms and statistical models of point sets."""
