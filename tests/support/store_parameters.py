"""Test parameters for the stores whose clients only the slow suite installs."""

import pytest

NEEDS_EXTRA = (pytest.mark.slow, pytest.mark.filterwarnings("ignore"))
S3, GCS = (pytest.param(kind, marks=NEEDS_EXTRA) for kind in ("s3", "gcs"))
