"""Errors, settings, the registries, and the record types that every other package uses."""
