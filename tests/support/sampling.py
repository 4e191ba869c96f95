"""Cases that each take seconds to compile for a GPU, of which a plain run tries only some."""

import os


def sampled(cases, count=1):
    """The first few, or all of them where DLHUB_TEST_GPU_PROGRAMS is set."""
    return list(cases)[: None if "DLHUB_TEST_GPU_PROGRAMS" in os.environ else count]
