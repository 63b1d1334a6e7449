"""One step of NeuroLogic A*esque decoding, for a batch of searches on any device."""
