"""Small questions about TVM's own nodes, and small changes to them."""
