"""Ranking the strategies that fit."""

from hyper_parallel.auto_parallel.sapp_nd.search.ranking import Candidate, Ranking, search

__all__ = ["Candidate", "Ranking", "search"]
