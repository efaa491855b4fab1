"""From a corpus in any format to an index of its usable utterances."""
