"""These need large libraries, so `make test-libraries` names them in an environment of its own."""

collect_ignore_glob = ["test_*.py"]
