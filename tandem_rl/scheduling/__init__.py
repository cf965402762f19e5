"""Who does what: tickets, weights on their way to workers, and the processes of a run."""
