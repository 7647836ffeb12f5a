"""What runs in a Kubernetes pod beside the agent. Its source travels in the pod's command."""
