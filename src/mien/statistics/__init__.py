"""Exposure, data quality, rates and co-occurrence, computed from tracks and events."""
