"""Runners, the processes that host one batch each, and how a worker starts and ends them."""
