"""Video, audio and image input and output, timestamps and live sources."""
