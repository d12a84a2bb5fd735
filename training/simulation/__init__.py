"""Render batches of training patches.

Shapes broadcast: a per-patch value is (patches, 1, 1), points are (patches, 1, points), and images
are (patches, height, width) with white at 1. A position is the complex number x + iy.
"""
