"""Class names that pickles of format version 1 refer to."""
