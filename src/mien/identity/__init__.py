"""Assign tracklets to people, and select, number and name those people."""
