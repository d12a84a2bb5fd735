"""Atomic writes, archives and tables; ELAN, BORIS, Praat, OpenFace and BIDS formats."""
