"""Which config is likely to be fastest on a problem that nobody has tuned."""
