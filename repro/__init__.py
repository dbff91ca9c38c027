"""Feature Pyramid Networks, reproduced beside MMDetection. The Python interface is `repro.api`."""
