"""The scenarios need the stand-in in place of CUDA, so test_stand_in.py gives them a process."""

collect_ignore = ["cuda12", "scenarios", "stand_in"]
