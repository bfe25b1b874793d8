"""What a dynamic size is taken to be, where a choice needs a number. A guess may cost time, but never a result."""

LARGE = 4096  # a side that fills any chip: the last range of sizes is planned for it, and widths are a model's
MODERATE = 256  # a side at which neither launches nor arithmetic dominate: it judges prologues and strides
EXPERT_ROWS = 128  # of each expert at prefill, which fill a tile: the last range is planned for at least so many
BATCH = 16  # enough to show that a batch multiplies the tiles, and too few to fill a chip alone
GROUP = 32  # the positions of K that share a scale; the shortest common group, whose scales cost the most
EPILOGUE_SIDE = 1024  # at which an epilogue's bytes and a launch both count, where its cut is chosen
INVARIANT_ROWS = 256  # under batch invariance, one plan serves decoding and prefill, so it lies between them
NORM_WIDTH = 8192  # wider than a tile of a row's statistics, so that only registers limit that tile
UNLIMITED = 2**20  # for a size that only caps something else, which a dynamic one should not
REPORTED = 128  # by which a report weighs matmuls against each other
