"""One rule for each kind of stage. Each takes a stage and a processor, and may decline."""
