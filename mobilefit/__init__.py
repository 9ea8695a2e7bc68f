"""Fit a vision model to a phone. The public functions are in `mobilefit.api`."""

import os

# These libraries read their switches when they load, so the defaults must be in place first.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
# By default torch's idle threads spin for so long that one other busy process makes calibration ten times slower.
os.environ.setdefault("GOMP_SPINCOUNT", "3000")
