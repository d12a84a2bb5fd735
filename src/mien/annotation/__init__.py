"""Human annotations, the operations that edit them, and their application to detections."""
