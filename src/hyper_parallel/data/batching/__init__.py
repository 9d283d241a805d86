"""From documents to steps: packing them into rows, and the order in which rows are taken."""
