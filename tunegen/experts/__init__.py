"""`Experts`: a layer of packed experts as a torch module."""
