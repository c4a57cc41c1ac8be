"""Plants faults, for rehearsals."""
