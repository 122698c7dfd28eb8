"""The versioned record as which every built-in object is pickled."""
