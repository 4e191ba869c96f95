"""The limits that docs/errors.md states. Past one, dlhub refuses at once."""

MAX_RANK = 64  # kMaxRank in native/tensor.h
MAX_SIGNATURE_LENGTH = 16_384
MAX_PARAMETERS = 256
MAX_SIZE_TERMS = 64
MAX_NESTING = 1000
MAX_VARIANTS = 64  # that a generic kernel keeps
MAX_ALIGNMENT = 1 << 21
MAX_THREADS = 1024  # kMaxThreads in native/threads/pool.h
