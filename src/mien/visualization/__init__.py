"""Plots, the video overlay and the HTML report."""
