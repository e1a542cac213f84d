"""The default precision against every golden. tests/conformance has float32."""

import pytest

from vischat_conformance.adapters.mlx_vischat import MlxVischat
from vischat_conformance.pytest_entry import conformance_test

test_rounded_products = pytest.mark.slow(conformance_test(MlxVischat("host", "half")))
