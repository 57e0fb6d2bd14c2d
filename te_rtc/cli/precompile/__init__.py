"""te-rtc precompile: fills the cache for a transformer, with no GPU and no framework."""
