"""The half of fedspan that runs at a site. It never imports `orchestrator`."""
