"""These need an older tvm-ffi than TVM does, so `make test-neighbours` names them in its own."""

collect_ignore_glob = ["test_*.py"]
