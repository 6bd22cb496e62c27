"""The test bed's fault proxy. `workflows.testbed.proxy` lists the faults and settings."""

from workflows.testbed.proxy import RECOVERABLE, fault_proxy

__all__ = ["RECOVERABLE", "fault_proxy"]
