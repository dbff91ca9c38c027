"""A user's own pyramid, backbone, head or implementation: finding, naming and building it."""
