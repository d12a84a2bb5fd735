"""The four image networks, with their training samples and losses."""
