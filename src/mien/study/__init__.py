"""Outputs for a whole study: tables, the methods paragraph and de-identified data sets."""
