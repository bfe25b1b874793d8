"""The region IR: frozen records of what one call computes, which every stage shares."""
