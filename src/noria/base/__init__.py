"""What every room shares: errors, units, progress and the cache folder."""
