"""Train an active shape model from labelled faces."""
