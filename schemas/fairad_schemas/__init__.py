"""The schemas of fairad's inputs and stored data: errors, protocols, settings and one Pandera model per table."""
