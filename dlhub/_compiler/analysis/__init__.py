"""What a PrimFunc declares, reads and writes. Nothing here changes it."""
