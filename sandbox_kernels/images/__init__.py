"""What guests boot from: OCI images, and the boot files of microVMs."""
