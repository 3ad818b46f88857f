"""OpenCV's own log must not reach the terminal."""

import os
import subprocess
import sys

import pytest


@pytest.mark.slow
def test_configured_process_prints_no_warning_with_ipp_disabled():
    script = (
        "from fairad.runtime.process_setup import configure_process; configure_process(); "
        "import cv2; print(cv2.ipp.useIPP())"
    )
    environment = {name: value for name, value in os.environ.items() if name != "OPENCV_LOG_LEVEL"}
    environment["OPENCV_IPP"] = "disabled"
    process = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True
    )
    assert (process.stdout, process.stderr) == ("False\n", "")
