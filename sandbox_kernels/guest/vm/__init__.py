"""A microVM's first process. `init.sh` mounts the root, and the guest's own Python goes on in `init`.

These files reach the guest in its initramfs, as a package of their own: they import nothing outside it.
"""
