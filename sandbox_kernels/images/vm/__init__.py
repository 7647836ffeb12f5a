"""What a microVM boots from: a guest kernel, an initramfs, and root disks made from OCI images."""

from .boot_files import build

__all__ = ["build"]
