"""Flower strategies for Silotune's sites. They also work in a ServerApp of your own."""

from silotune.strategies.domain_dp import DomainDPFedAvg
from silotune.strategies.fedavg import SiteFedAvg

__all__ = ["DomainDPFedAvg", "SiteFedAvg"]
