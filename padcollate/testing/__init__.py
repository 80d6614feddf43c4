"""Property tests for your own datasets, collate functions and rules, on Hypothesis."""

from padcollate._util.checks import require

require("hypothesis", extra="testing", purpose="padcollate.testing")

from padcollate.testing.collates import assert_collates  # noqa: E402
from padcollate.testing.isolation import assert_isolated  # noqa: E402
from padcollate.testing.laws import assert_rule_laws  # noqa: E402
from padcollate.testing.strategies import (  # noqa: E402
    arrays,
    batches,
    dataset_batches,
    orb_descriptors,
    samples,
    waveforms,
)
from padcollate.testing.workers import assert_worker_safe  # noqa: E402

__all__ = [
    "arrays",
    "assert_collates",
    "assert_isolated",
    "assert_rule_laws",
    "assert_worker_safe",
    "batches",
    "dataset_batches",
    "orb_descriptors",
    "samples",
    "waveforms",
]
