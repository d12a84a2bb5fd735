"""Peer aligners. Each takes (image_count, height, width), and returns mien's 3x3 transforms."""

from contextlib import suppress

import numpy as np

RASL_ITERATIONS, RASL_INSET_PIXELS = 50, 15
ECC_PASSES, ECC_ITERATIONS = 3, 50


def align_with_rasl(images: np.ndarray) -> np.ndarray:
    """Run the Python port of Peng et al.'s RASL on the middle of the frame."""
    import rasl

    initial = [rasl.AffineTransform().inset(image.shape, RASL_INSET_PIXELS) for image in images]
    _, _, transforms, _ = rasl.rasl(list(images), initial, maxiter=RASL_ITERATIONS)
    return np.array([item.matrix @ np.linalg.inv(item.frame) for item in transforms])


def align_with_stackreg(images: np.ndarray) -> np.ndarray:
    """Register each image to the mean with pystackreg."""
    from pystackreg import StackReg

    registration = StackReg(StackReg.AFFINE)
    return registration.register_stack(images.astype(np.float64), reference="mean")


def align_with_ecc(images: np.ndarray) -> np.ndarray:
    """Register each image to the mean with OpenCV's ECC, and update the mean between passes."""
    import cv2

    def warp_image(image: np.ndarray, transform: np.ndarray) -> np.ndarray:
        flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        size = image.shape[::-1]
        return cv2.warpAffine(image, transform[:2], size, None, flags, cv2.BORDER_REFLECT)

    images = images.astype(np.float32)
    transforms = np.array([np.eye(3)] * len(images), np.float32)
    criteria = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, ECC_ITERATIONS, 1e-4)
    for _ in range(ECC_PASSES):
        mean = np.mean(list(map(warp_image, images, transforms)), axis=0)
        for index, image in enumerate(images):
            with suppress(cv2.error):  # an image that does not converge keeps its transform
                initial = transforms[index, :2].copy()
                _, estimate = cv2.findTransformECC(
                    mean, image, initial, cv2.MOTION_AFFINE, criteria
                )
                transforms[index, :2] = estimate
    return transforms
