"""Train the head gesture models: a network on simulation, and a scorer on labeled data."""
