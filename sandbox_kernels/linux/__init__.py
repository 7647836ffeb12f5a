"""Running a program confined on Linux: bubblewrap, seccomp and resource limits.

Describe it with `confinement.Confinement`, and start it with `confined.Confined`.
"""
