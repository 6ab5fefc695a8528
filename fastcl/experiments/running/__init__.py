"""Plans an experiment, runs each of its jobs, and guards its folder."""
