"""What the host's code is made of, whichever device it drives."""
