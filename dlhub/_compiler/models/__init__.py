"""From a Relax module to an executable for the VM."""
