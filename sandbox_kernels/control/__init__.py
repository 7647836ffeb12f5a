"""The gateways' control endpoints: how they are found, and the one client that speaks to them."""

from .client import ControlClient, GatewayGone
from .registry import live_gateways, reap_leftovers

__all__ = ["ControlClient", "GatewayGone", "live_gateways", "reap_leftovers"]
