"""Who plays what: tickets and faults, the workers' connections, and weights on their way there."""
