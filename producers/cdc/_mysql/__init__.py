"""MySQL as a source. This file imports nothing, so that `types` can be used without the optional driver."""
