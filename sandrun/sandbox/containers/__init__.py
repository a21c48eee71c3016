"""The back end for Podman and Docker, on their command-line clients."""
