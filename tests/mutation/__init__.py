"""The mutation study: ports that `parity.port` wrote, changed mechanically and judged by brute force."""
