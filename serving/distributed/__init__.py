"""Many machines, on Ray, which does the membership, the placement of actors and the transport."""
