"""Deciding which envs move to which worker. There is no I/O and no clock here.

`speeds.py` turns noisy step times into beliefs that seldom change, `packing.py` finds a layout that is fast
under those beliefs, and `policy.py` decides whether and when to go there.
"""

from zmqvec.client.balance.loads import BatchLoad, Move, Offer
from zmqvec.client.balance.policy import Memory, plan
from zmqvec.client.balance.speeds import slow_workers

__all__ = ["BatchLoad", "Memory", "Move", "Offer", "plan", "slow_workers"]
