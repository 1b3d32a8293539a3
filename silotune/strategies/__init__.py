"""Flower strategies for Silotune's sites. They also work in a ServerApp of your own."""

from silotune.strategies.domain_dp import DomainDPFedAvg
from silotune.strategies.fedavg import SiteFedAvg
from silotune.strategies.fedpower import FedPower
from silotune.strategies.frozen_a import FedSVD, FFALoRA
from silotune.strategies.powerdp import PowerDP

__all__ = ["DomainDPFedAvg", "FFALoRA", "FedPower", "FedSVD", "PowerDP", "SiteFedAvg"]
