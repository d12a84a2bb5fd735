"""The multi-view active shape model of Kanaujia, Huang and Metaxas (2006).

Section numbers refer to their paper, "Emblem Detections by Tracking Facial Features".
"""
