"""The driver, which takes several engines through an update."""
