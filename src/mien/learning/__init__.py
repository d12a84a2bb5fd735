"""Train an event classifier from a lab's own codings."""
