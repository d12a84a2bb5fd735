"""Face detection and landmark fitting in single images."""
