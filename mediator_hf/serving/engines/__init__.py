"""The engines that write an answer's tokens, behind one interface."""
