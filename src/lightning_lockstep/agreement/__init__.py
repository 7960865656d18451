"""Ranks compare notes: who is where, who has data, who is gone."""

from lightning_lockstep.agreement.meeting import gather, meet, together

__all__ = ["gather", "meet", "together"]
