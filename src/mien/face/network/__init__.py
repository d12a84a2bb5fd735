"""The landmark backend built on small convolutional networks."""
