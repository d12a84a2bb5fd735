"""Agreement between detections and codings, and between coders."""
