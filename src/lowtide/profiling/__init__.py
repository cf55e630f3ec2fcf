"""The profile of a recorded step: its operators, their times, and its gradients' sizes."""
