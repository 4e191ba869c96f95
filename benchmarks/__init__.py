"""dlhub's time over a peer's, taken in turns in one run."""

import os

os.environ["DLHUB_CACHE_DIR"] = ""  # starts.py, which measures the cache, has folders of its own
