"""What every layer shares: errors, limits, dtypes, devices, `tvm_ffi`, and text and HTML."""
