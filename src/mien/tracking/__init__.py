"""Track faces through video."""
