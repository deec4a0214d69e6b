"""``%%ddp --stop-on-nan`` on a rank. ``guard`` stops the step, and ``replay`` finds where the NaN began."""
