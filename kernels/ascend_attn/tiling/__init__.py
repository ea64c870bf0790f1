"""Which tiles a layer gets: from its chip's table, within one budget of on-chip memory."""
