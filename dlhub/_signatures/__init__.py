"""The signature language: parsing, binding and printing."""
