"""Filters that isolate the fine detail of a grayscale image, which differs between two parts of one design."""

import cv2
import numpy as np

from fairad_schemas.arrays import Array, Floats

BLOB_SIGMA = 1.2
_CONTRAST_SIGMA = 4


def blur_image(image: Array, sigma: float) -> Floats:
    return np.asarray(cv2.GaussianBlur(image, (0, 0), sigma))


def normalize_contrast(grayscale: Array) -> Floats:
    """Remove illumination and exposure. The 1 in the denominator avoids amplifying noise in flat areas."""
    image = grayscale.astype(np.float32)
    high_pass = image - blur_image(image, _CONTRAST_SIGMA)
    normalized: Floats = high_pass / (np.sqrt(blur_image(high_pass * high_pass, _CONTRAST_SIGMA)) + 1)
    return normalized


def compute_blob_response(normalized: Floats) -> Floats:
    """Return the Hessian eigenvalue that is closer to 0, or 0 where the two eigenvalues differ in sign.

    Bright and dark blobs respond. Edges and ridges, which all parts of one design share, do not.
    """
    smoothed = blur_image(normalized, BLOB_SIGMA)
    dxx = cv2.Sobel(smoothed, cv2.CV_32F, 2, 0)
    dyy = cv2.Sobel(smoothed, cv2.CV_32F, 0, 2)
    dxy = cv2.Sobel(smoothed, cv2.CV_32F, 1, 1)
    eigenvalue_mean = (dxx + dyy) / 2
    half_gap = cv2.magnitude((dxx - dyy) / 2, dxy)
    return np.asarray(eigenvalue_mean - np.clip(eigenvalue_mean, -half_gap, half_gap))
