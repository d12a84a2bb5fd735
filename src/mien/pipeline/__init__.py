"""End-to-end analysis of one file, a batch, a live source or an image set."""
